"""Folders that come with tables, as data sets are published and as labelling tools export them."""

import json

import numpy as np
import pyarrow.parquet
import pytest
from helpers import dataset_of, picture, recipe, save
from PIL import Image

from rootleaf import UserError
from rootleaf.errors import suggestion
from rootleaf.inference.predictions import check_not_labels
from rootleaf.input_pipeline.dataset import Scoring, load_dataset


def write(root, images, tables):
    for i, path in enumerate(images.split()):
        if "trimaps" in path or "regions" in path:
            save(root / path, np.tri(16, k=i, dtype=np.uint8))
        else:
            save(root / path, picture(i))
    for path, text in tables.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text(text)
    return root


def read(source, **overrides):
    samples = dataset_of(source, **overrides).samples
    return " ".join(sorted(f"{s.path}:{s.label}:{s.given_split[:3]}" for s in samples))


READABLE = {
    "a table of classes and boxes for one split": (
        "train/a/images/a0.png train/b/images/b0.png val/images/v.png test/images/t.png",
        {
            "val/annotations.txt": "v.png\tb\t0\t3\t9\t9\n",
            "train/a/boxes.txt": "a0.png\t0\t3\t9\t9\n",
            "ids.txt": "a\nb\n",
        },
        "train/a/images/a0.png:a:tra train/b/images/b0.png:b:tra val/images/v.png:b:val",
    ),
    "a one-hot table in each split": (
        "train/1.png train/2.png valid/1.png",
        {
            "train/_classes.csv": "filename, a, b\n1.png, 1, 0\n2.png, 0, 1",
            "valid/_classes.csv": "filename, a, b\n1.png, 0, 1",
        },
        "train/1.png:a:tra train/2.png:b:tra valid/1.png:b:val",
    ),
    "JSON Lines in each split": (
        "train/1.png train/2.png test/1.png",
        {
            "train/metadata.jsonl": '{"file_name": "1.png", "label": 0}\n'
            '{"file_name": "2.png", "label": 1}',
            "test/metadata.jsonl": '{"file_name": "1.png", "label": [1]}',
        },
        "test/1.png:1:tes train/1.png:0:tra train/2.png:1:tra",
    ),
    "shared ids, a test list with no labels and a submission": (
        "train/1.png train/2.png test/1.png test/2.png",
        {
            "trainLabels.csv": "id,label\n1,a\n2,b",
            "test.csv": "id\n1\n2",
            "sample_submission.csv": "id,label\n1,a\n2,a",
        },
        "train/1.png:a:tra train/2.png:b:tra",
    ),
    "placeholders for test labels": (
        "train/1.png train/2.png test/3.png test/4.png test/5.png",
        {"train.csv": "id,label\n1,0\n2,1", "sample.csv": "id,label\n3,0\n4,0\n5,0"},
        "train/1.png:0:tra train/2.png:1:tra",
    ),
    "a table for each split, and one folder": (
        "images/1.png images/2.png images/3.png",
        {"train.csv": "id,label\n1,a\n2,b", "val.csv": "id,label\n3,a"},
        "images/1.png:a:tra images/2.png:b:tra images/3.png:a:val",
    ),
    "lists of paths that split class folders": (
        "images/a/1.png images/b/2.png images/a/3.png images/b/4.png",
        {"meta/train.txt": "a/1\nb/2", "meta/test.txt": "a/3\nb/4"},
        "images/a/1.png:a:tra images/a/3.png:a:tes images/b/2.png:b:tra images/b/4.png:b:tes",
    ),
    "folders that are only parts": (
        "images_part_1/1.png images_part_2/2.png images_part_2/3.png",
        {"metadata.csv": "image_id,dx\n1,a\n2,b\n3,a"},
        "images_part_1/1.png:a: images_part_2/2.png:b: images_part_2/3.png:a:",
    ),
    "numbers for the class folders, and a bare test folder": (
        "Train/a/1.png Train/b/1.png Test/1.png",
        {
            "Train.csv": "ClassId,Path\n0,Train/a/1.png\n1,Train/b/1.png",
            "Test.csv": "ClassId,Path\n1,Test/1.png",
        },
        "Test/1.png:b:tes Train/a/1.png:a:tra Train/b/1.png:b:tra",
    ),
    "credits and our own predictions": (
        "a/1.png b/2.png",
        {
            "LICENSE.txt": "a/1.png CC-BY by Ann\nb/2.png CC-BY by Ann",
            "out.csv": "path,rank,label,probability\na/1.png,1,a,0.9\nb/2.png,1,a,0.8",
        },
        "a/1.png:a: b/2.png:b:",
    ),
}


@pytest.mark.parametrize(("images", "tables", "expected"), READABLE.values(), ids=READABLE)
def test_a_folder_with_tables(tmp_path, capsys, images, tables, expected):
    assert read(write(tmp_path, images, tables)) == expected
    assert "warning" not in capsys.readouterr().err


def test_a_table_that_contradicts_the_folders_needs_a_choice(tmp_path):
    write(tmp_path, "x/1.png x/2.png y/3.png", {"labels.csv": "file,label\n1,a\n2,b\n3,b"})
    with pytest.raises(UserError, match=r"differ from the class folders.*ignore='labels\.csv'"):
        dataset_of(tmp_path)
    assert dataset_of(tmp_path, ignore="*.csv").classes == ["x", "y"]
    assert dataset_of(tmp_path, columns={"label": "label"}).classes == ["a", "b"]


def test_a_table_beside_class_folders_may_give_only_subjects(tmp_path):
    images = [f"{'ab'[i % 2]}/scans/{i}.png" for i in range(40)]
    rows = "".join(f"{i}.png,{i // 4}\n" for i in range(40))
    dataset = dataset_of(write(tmp_path, " ".join(images), {"who.csv": f"file,patient\n{rows}"}))
    sides = {(images.index(sample.path) // 4, sample.split) for sample in dataset.samples}
    assert (dataset.classes, len(sides), len(dataset.splits["validation"])) == (["a", "b"], 10, 8)


def test_a_runs_fields_do_not_bind_other_data(tmp_path):
    config = recipe(columns={"label": "dx"}, image_folder="scans", label_pattern="^(.)_")
    write(tmp_path, "a/1.png b/2.png", {"other.csv": "path,label\na/1.png,a\nb/2.png,b"})
    for source in tmp_path, tmp_path / "other.csv":
        dataset = load_dataset(source, config, Scoring(["a", "b"], None, [], ["test"]))
        assert sorted(dataset.labels[dataset.splits["test"]]) == [0, 1]


def test_paths_may_start_in_an_image_folder_beside_the_tables_own(tmp_path):
    write(tmp_path, "images/a/1.png images/b/2.png", {"meta/train.txt": "a/1\nb/2"})
    dataset = dataset_of(tmp_path / "meta/train.txt")
    assert dataset.classes == ["a", "b"]
    assert (tmp_path / "images/a/1.png").as_posix() in dataset.reading


def test_ids_are_sought_in_their_own_split_and_a_missing_file_gets_no_stand_in(tmp_path):
    images = "train/1.png train/2.png test/1.png test/3.png"
    text = "id,label\n1,a\n2,b\n3,b"
    write(tmp_path, images, {"trainLabels.csv": text, "labels.csv": text})
    assert read(tmp_path / "trainLabels.csv") == "train/1.png:a: train/2.png:b:"
    with pytest.raises(UserError, match=r"1 could be test/1\.png or train/1\.png.*image_folder"):
        dataset_of(tmp_path / "labels.csv")
    assert read(tmp_path / "labels.csv", image_folder="train") == "train/1.png:a: train/2.png:b:"


def test_the_folders_in_a_tables_paths_give_its_splits(tmp_path):
    text = "path,label\ntrain/1.png,a\ntrain/2.png,b\ntest/1.png,b"
    write(tmp_path, "train/1.png train/2.png test/1.png", {"labels.csv": text})
    assert read(tmp_path / "labels.csv") == "test/1.png:b:tes train/1.png:a:tra train/2.png:b:tra"


@pytest.mark.parametrize("masks", ["trimaps", "regions"])
def test_ids_never_lead_to_masks(tmp_path, masks):
    images = f"images/p.png images/q.png notes/{masks}/p.png notes/{masks}/q.png"
    table = write(tmp_path, images, {"notes/list.txt": "path label\np a\nq b"}) / "notes/list.txt"
    with pytest.raises(UserError, match=f"{masks}.*image_folder"):
        dataset_of(table)
    assert {s.path for s in dataset_of(table, image_folder="../images").samples} == {
        (tmp_path / "images" / name).as_posix() for name in ("p.png", "q.png")
    }


@pytest.mark.parametrize("cache_limit_gb", [0, 1])
def test_images_inside_parquet(tmp_path, cache_limit_gb):
    features = {"image": {"_type": "Image"}, "label": {"names": ["oak", "elm"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (tmp_path / "set/data").mkdir(parents=True)
    shards = {"train-0-of-2": [0, 1, 0], "train-1-of-2": [1], "val-0": [1], "test-0": [-1, -1]}
    expected = {}
    for number, (shard, labels) in enumerate(shards.items()):
        images = []
        for row, label in enumerate(labels):
            pixels = picture([number, row], shape=(8, 8))
            images.append({"bytes": save(tmp_path / "a.png", pixels).read_bytes(), "path": None})
            expected[f"data/{shard}.parquet#{row}"] = pixels, label, shard[:3]
        table = pyarrow.table({"image": images, "label": labels}, metadata=metadata)
        pyarrow.parquet.write_table(table, tmp_path / f"set/data/{shard}.parquet", row_group_size=2)

    dataset = dataset_of(tmp_path / "set", cache_limit_gb=cache_limit_gb)
    assert (dataset.classes, len(dataset.samples), dataset.unlabelled) == (["oak", "elm"], 5, 2)
    for row, sample in enumerate(dataset.samples):
        pixels, *rest = expected[sample.path]
        np.testing.assert_array_equal(dataset.read(np.array([row]))[0], pixels)
        assert [dataset.labels[row], sample.split[:3]] == rest


def test_a_hint_is_given_only_for_a_likely_slip():
    fields = ["optimizer.muon.decay", "optimizer.momentum"]
    assert suggestion("-1", ["0", "1"]) == suggestion("optimizer.weight_decay", fields) == ""
    assert suggestion("optimizer.momentom", fields) == " Did you mean 'optimizer.momentum'?"
    assert suggestion("optimiser.momentum", fields) == " Did you mean 'optimizer.momentum'?"


def test_predictions_replace_only_predictions(tmp_path):
    (tmp_path / "out.csv").write_text("path,rank,label,probability\na.png,1,a,1\n")
    check_not_labels(tmp_path / "out.csv")
    (tmp_path / "out.csv").write_text("month,rent\nMay,700\n")
    with pytest.raises(UserError, match="not our predictions"):
        check_not_labels(tmp_path / "out.csv")


@pytest.mark.parametrize("inner", ["", "train/"])
def test_editions_of_one_set_of_classes_are_not_taken_for_classes(tmp_path, inner):
    paths = [
        f"{outer}/{inner}{name}/0.png" for outer in ("colour", "grey") for name in ("ash", "elm")
    ]
    write(tmp_path, " ".join(paths), {})
    with pytest.raises(UserError, match="each of colour, grey holds ash, elm"):
        dataset_of(tmp_path)
    assert dataset_of(tmp_path, levels=1).classes == ["colour", "grey"]


def test_a_table_that_cannot_be_read_is_refused_or_named(tmp_path):
    write(tmp_path, "a/0.png b/0.png", {"prices.xlsx": "damaged", "boxes.json": "{}"})
    assert "Not read: boxes.json, prices.xlsx." in dataset_of(tmp_path).reading
    (tmp_path / "prices.xlsx").rename(tmp_path / "splits.xlsx")
    with pytest.raises(UserError, match=r"ignore='splits\.xlsx'"):
        dataset_of(tmp_path)


def test_pillow_images_are_trained_on_as_they_are_predicted():
    clear = [Image.new("RGBA", (8, 8), (0, 0, 0, alpha)) for alpha in (0, 255)]
    dataset = dataset_of((clear, ["clear", "black"]))
    pixels = dataset.read(np.argsort(dataset.labels))
    assert pixels.mean((1, 2, 3)).tolist() == [0, 255]
