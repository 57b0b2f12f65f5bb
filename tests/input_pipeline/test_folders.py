import json
import os
import unicodedata

import numpy as np
import pytest
from helpers import CLASSES, cli, dataset_of, picture, recipe, save, write_photos
from PIL import Image

from rootleaf import UserError
from rootleaf.input_pipeline.dataset import load_dataset


def lay_out(root, paths):
    for i, path in enumerate(paths.split()):
        save(root / path, picture(i), format="PNG")
    return root


def given(dataset):
    return sorted(f"{sample.given_split}:{sample.label}" for sample in dataset.samples)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a/1.png b/x/y/1.JPG b/no_extension", ":a :b :b"),
        ("zip/data/a/1.png zip/data/b/1.png", ":a :b"),
        ("Training/a/1.png Training/b/1.png Valid/b/1.png", "train:a train:b validation:b"),
        (
            "train/a/1.png train/b/1.png val/a/x/1.png val/a/y/1.png",
            "train:a train:b validation:a validation:a",
        ),
        (
            "seg_train/seg_train/a/1.png seg_train/seg_train/b/1.png seg_test/seg_test/a/1.png "
            "seg_pred/seg_pred/1.png",
            "test:a train:a train:b",
        ),
        ("train/1.png test/1.png bus/1.png", ":bus :test :train"),
        ("train/steam/1.png train/diesel/1.png bus/1.png car/1.png", ":bus :car :train :train"),
        ("train/a/1.png train/b/1.png", ":a :b"),
        ("a/1.png b/1.png .git/1.png a/._1.png __MACOSX/a/1.png b/@eaDir/1.png", ":a :b"),
        ("a/train/1.png a/test/1.png b/train/1.png", "test:a train:a train:b"),
        ("a/day/train/1.png a/day/val/1.png b/train/1.png", "train:a train:b validation:a"),
        ("train/a/1.png train/b/1.png test/whatever/1.png", "train:a train:b"),
        ("train/a/1.png train/b/1.png test1/1.png test2/1.png", "train:a train:b"),
        ("a/1.png b/1.png unlabelled/1.png", ":a :b"),
        ("mask/1.png no_mask/1.png", ":mask :no_mask"),
        ("a/day1/1.png a/day2/1.png b/day1/1.png b/day2/1.png", ":a :a :b :b"),
        ("a/1.png b/1.png maps/1-a.heatmap.png a/2-b.heatmap.png", ":a :b"),
        ("traindata/a/1.png traindata/b/1.png testdata/a/1.png", "test:a train:a train:b"),
        ("10/1.png 2/1.png [x]/1.png", ":10 :2 :[x]"),
    ],
)
def test_layouts_load_without_a_warning(tmp_path, capsys, paths, expected):
    dataset = dataset_of(lay_out(tmp_path, paths))
    assert given(dataset) == expected.split()
    assert dataset.classes == sorted(dataset.classes)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("", "holds no images"),
        ("1.png 2.png", "no class folders"),
        ("a/1.png a/2.png", "only the class 'a'"),
        ("train/ant/1.png train/bee/1.png val/Bee/1.png", "lacks: Bee .* Did you mean 'bee'"),
        ("val/a/1.png test/b/1.png", "no training images"),
        ("train/a/1.png val/a/1.png valid/a/1.png", "look like the validation split"),
        ("train/a/1.png train/b/1.png samples/1.png", "could be a split, or a class"),
        ("a/1.png b/1.png val/a/1.png", "could be a split, or a class"),
        ("images/1.png labels.csv", "labels.csv is not a table"),
        ("train/1.png test/1.png", "no class folders or table for its train images"),
        ("cars_train/1.png cars_test/1.png extra/1.png", "no class folders or table"),
        ("train/a/1.png train/b/1.png val/1.png", "table for its validation images"),
        ("a/1.png b/1.png test/1.png", "could be a split, or a class"),
        ("images_part_1/1.png images_part_2/2.png", "no class folders"),
        ("images/a/1.png images/b/1.png labels/a/1.png labels/b/1.png", "ignore=labels"),
        ("a/train/1.png a/test/1.png b/1.png", "b has none"),
        ("IMG_1.png IMG_2.png DSC_1.png DSC_2.png", "label_pattern=.* would find DSC, IMG"),
    ],
)
def test_unusable_layouts_are_explained(tmp_path, paths, message):
    with pytest.raises(UserError, match=message):
        dataset_of(lay_out(tmp_path, paths))


def test_two_levels_keep_classes_with_one_name_apart(tmp_path):
    lay_out(tmp_path, "train/Parus/major/1.png train/Plantago/major/1.png val/Parus/major/1.png")
    assert dataset_of(tmp_path, levels=2).classes == ["Parus/major", "Plantago/major"]


def test_labels_are_looked_up_by_name_in_either_spelling(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    dataset = dataset_of(lay_out(tmp_path, f"train/a/1.png train/é/1.png val/{decomposed}/1.png"))
    assert dataset.labels[dataset.splits["validation"]].tolist() == [1]


def test_links_are_followed_but_not_in_circles(tmp_path):
    lay_out(tmp_path, "store/a/1.png data/b/1.png")
    (tmp_path / "data/a").symlink_to(tmp_path / "store/a")
    (tmp_path / "data/b/again").symlink_to(".")
    (tmp_path / "data/b/up").symlink_to("../..")
    assert given(dataset_of(tmp_path / "data")) == [":a", ":b"]


def test_a_class_may_share_its_name_with_a_split(tmp_path):
    lay_out(tmp_path, "train/train/1.png train/bus/1.png test/train/1.png test/bus/1.png")
    first = dataset_of(tmp_path)
    assert given(first) == ["test:bus", "test:train", "train:bus", "train:train"]
    assert load_dataset(tmp_path, recipe(), saved=first.samples).samples == first.samples


def test_a_drive_whose_inodes_are_all_zero(tmp_path, monkeypatch):
    lay_out(tmp_path, "a/x/1.png b/1.png")
    stat = os.stat

    def without_inode(*args, **kwargs):
        mode, _, *rest = found = stat(*args, **kwargs)
        return os.stat_result((mode, 0, *rest), {"st_mtime_ns": found.st_mtime_ns})

    monkeypatch.setattr(os, "stat", without_inode)
    assert tmp_path.stat().st_ino == 0
    assert given(dataset_of(tmp_path)) == [":a", ":b"]


def test_only_our_own_run_folders_are_skipped(tmp_path, trained):
    lay_out(tmp_path, "a/1.png b/1.png runs/curves.png")
    (tmp_path / "a/run.json").write_text('{"format_version": 1, "exposure_ms": 20}')
    (tmp_path / "runs/run.json").write_bytes((trained / "run.json").read_bytes())
    assert given(dataset_of(tmp_path)) == [":a", ":b"]


def test_a_loose_picture_does_not_undo_splits_inside_classes(tmp_path):
    dataset = dataset_of(lay_out(tmp_path, "a/train/1.png a/test/1.png b/train/1.png b/cover.png"))
    assert given(dataset) == ["test:a", "train:a", "train:b"]
    assert [path for path, _ in dataset.skipped] == ["b/cover.png"]


@pytest.mark.parametrize(
    ("paths", "expected", "unlabelled"),
    [
        ("train/cat.0.jpg train/dog.0.jpg test1/1.jpg", "train:cat train:dog", 1),
        ("train/train/cat.0.jpg train/train/dog.0.jpg test/test/1.jpg", "train:cat train:dog", 1),
        ("cat.0.jpg dog.0.jpg", ":cat :dog", 0),
        ("x/cat.0.jpg x/dog.0.jpg y/dog.1.jpg", ":cat :dog :dog", 0),
        ("PetImages/Cat/0.jpg PetImages/Dog/0.jpg", ":Cat :Dog", 0),
        ("cats/cat.0.jpg dogs/dog.0.jpg", ":cats :dogs", 0),
    ],
)
def test_the_pets_recipe_reads_each_edition(tmp_path, capsys, paths, expected, unlabelled):
    dataset = dataset_of(lay_out(tmp_path, paths), name="resvgg16_pets", image_size=8)
    assert (given(dataset), dataset.unlabelled) == (expected.split(), unlabelled)
    assert capsys.readouterr().err == f"Read as: {dataset.reading}\n"
    assert ("Left out 1 unlabelled" in dataset.reading) == bool(unlabelled)


def test_a_label_pattern_is_checked_and_names_what_it_misses(tmp_path):
    lay_out(tmp_path, "oak_1.png elm_1.png cover.png")
    dataset = dataset_of(tmp_path, label_pattern="^(.*)_")
    assert (dataset.classes, dataset.skipped[0].path) == (["elm", "oak"], "cover.png")
    for pattern in "oak|elm", "(oak":
        with pytest.raises(UserError, match="label_pattern is"):
            dataset_of(tmp_path, label_pattern=pattern)


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{c}/images/{i}.png", "{c}/masks/{i}.png"),
        ("{c}/x/scan{i}.png", "{c}/lung outlines/scan{i}.png"),
        ("{c}/{c} ({i}).png", "{c}/{c} ({i})_mask.png"),
        ("{c}/{i}_sat.png", "{c}/{i}_roi.png"),
        ("{c}/{i}.png", "{c}/roi_{i}.png"),
        ("{c}/{i}.jpg", "{c}/{i}.png"),
        ("train/{c}/{i}.png", "train/{c}/regions/{i}.jpg"),
        ("colour/{c}/{i}.png", "outlines/{c}/{i}.png"),
    ],
)
def test_masks_are_refused_with_a_pattern_that_leaves_them_out(tmp_path, photo, mask):
    photos = []
    for i in range(8):
        photos.append(photo.format(c="ab"[i % 2], i=i))
        save(tmp_path / photos[-1], picture(i))
        save(tmp_path / mask.format(c="ab"[i % 2], i=i), np.tri(16, k=i, dtype=np.uint8) * 255)
    with pytest.raises(UserError, match="seems to hold masks") as refusal:
        dataset_of(tmp_path)
    dataset = dataset_of(tmp_path, ignore=str(refusal.value).split("'")[1])
    assert sorted(sample.path for sample in dataset.samples) == sorted(photos)
    assert dataset.classes == ["a", "b"]


def test_drawings_in_flat_colours_are_not_masks(tmp_path):
    for i in range(8):
        path = tmp_path / "ab"[i % 2] / f"set{i // 4}" / f"{i % 4}.png"
        save(path, np.tri(16, k=i, dtype=np.uint8) * 255)
    assert len(dataset_of(tmp_path).samples) == 8


def test_inspect_reports_counts_skipped_files_and_leaks(tmp_path, capsys):
    data = write_photos(tmp_path / "data", {"train": 3, "val": 1})
    lay_out(data, "train/loose.png train/lime/raw.nef")
    (data / "train/lime/page.jpg").write_text("<html>")
    (data / "train/lime/notes.txt").write_text("not a picture")
    (data / "train/lime/dead.png").symlink_to("nowhere")
    (data / "train/banana").mkdir()
    (data / "val/lime/copy.png").write_bytes((data / "train/lime/0.png").read_bytes())
    report, sheet = tmp_path / "out/report.json", tmp_path / "sheet.png"
    assert cli("inspect", "--data", data, "--output", report, "--sheet", sheet) == 0

    summary = json.loads(report.read_text())
    assert summary["classes"] == CLASSES
    assert summary["reading"] == "class folders in train, val (=1+1, berry, lime)."
    assert summary["splits"]["validation"] == {"=1+1": 1, "berry": 1, "lime": 2}
    assert summary["leaks"] == [{"path": "val/lime/copy.png", "same_as": "train/lime/0.png"}]
    skipped = {item["path"] for item in summary["skipped"]}
    assert skipped == {
        "train/loose.png",
        *(f"train/lime/{n}" for n in ("raw.nef", "page.jpg", "dead.png")),
    }
    output = capsys.readouterr()
    assert all(name in output.err for name in (*skipped, "train/banana", "copy.png"))
    assert "3 classes, 4 files skipped, 1 in two splits" in output.out
    with Image.open(sheet) as drawn:
        red, green, _ = drawn.getpixel((60, 80))
        assert red > 2 * green


def test_one_picture_under_two_labels_is_reported(tmp_path, capsys):
    for label in "ab":
        save(tmp_path / label / "1.png", picture(0))
    assert dataset_of(tmp_path).conflicts() == [("a/1.png", "b/1.png")]
    assert "two different labels" in capsys.readouterr().err


def test_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    assert cli("inspect", "--data", lay_out(tmp_path, "a/1.png \x1b[2Jb/1.png")) == 0
    assert "\\x1b[2Jb" in capsys.readouterr().out
