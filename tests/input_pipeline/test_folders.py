import json
import unicodedata

import pytest
from helpers import CLASSES, cli, dataset_of, picture, save, write_photos
from PIL import Image

from rootleaf import UserError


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
        ("train/1.png test/1.png train/_classes.csv", "Pass the manifest"),
        ("images/1.png labels.csv", "Pass a manifest"),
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
