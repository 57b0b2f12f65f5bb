import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import dataset_of, write_cifar
from hypothesis import given, settings
from hypothesis import strategies as st

from rootleaf import UserError


@pytest.mark.parametrize("packing", [None, "parent", "gztar", "zip"])
@pytest.mark.parametrize("python", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_every_edition_gives_the_images_and_their_labels(tmp_path, classes, python, packing):
    source = tmp_path / "download/cifar-batches"
    images, labels = write_cifar(source, classes, python)
    if packing == "parent":
        source = source.parent
    elif packing:
        source = shutil.make_archive(tmp_path / "cifar", packing, source.parent)
    dataset = dataset_of(source, image_size=32)
    rows = dataset.splits["train"]
    found = dict(
        zip(map(np.ndarray.tobytes, dataset.read(rows)), dataset.labels[rows], strict=True)
    )
    assert found == dict(zip(map(np.ndarray.tobytes, images), labels, strict=True))
    assert list(dataset.splits) == ["train", "test"]
    assert len(dataset.classes) == classes


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.booleans(), st.integers(2, 6), st.integers(1, 5), st.none() | st.floats(0, 0.999))
def test_any_files_give_every_image_or_an_error_naming_the_cut_one(python, each, which, kept):
    with tempfile.TemporaryDirectory() as name:
        images, labels = write_cifar(folder := Path(name, "cifar"), python=python, per_file=each)
        if kept is not None:
            (file,) = folder.glob(f"data_batch_{which}*")
            os.truncate(file, int(kept * file.stat().st_size))
            with pytest.raises(UserError, match=f"data_batch_{which}"):
                dataset_of(folder)
            return
        dataset = dataset_of(folder, image_size=32)
        rows = dataset.splits["train"]
        found = zip(map(np.ndarray.tobytes, dataset.read(rows)), dataset.labels[rows], strict=True)
        assert sorted(found) == sorted(zip(map(np.ndarray.tobytes, images), labels, strict=True))


def test_cifar_is_resized_for_other_recipes(tmp_path):
    write_cifar(tmp_path / "cifar")
    small, large = (dataset_of(tmp_path / "cifar", name="resvgg16", image_size=n) for n in (32, 64))
    rows = np.arange(24)
    np.testing.assert_array_equal(large.read(rows)[:, ::2, ::2], small.read(rows))


@pytest.mark.parametrize(("python", "name"), [(False, "data_batch_3.bin"), (True, "data_batch_3")])
def test_a_truncated_or_missing_file_is_named(tmp_path, python, name):
    write_cifar(tmp_path / "cifar", python=python)
    os.truncate(tmp_path / "cifar" / name, 5000)
    with pytest.raises(UserError, match=f"{name} in .* is truncated"):
        dataset_of(tmp_path / "cifar")
    (tmp_path / "cifar" / name).unlink()
    with pytest.raises(UserError, match=f"lacks {name}"):
        dataset_of(tmp_path / "cifar")


def test_a_file_cut_between_records_is_noticed(tmp_path):
    write_cifar(tmp_path / "cifar")
    os.truncate(tmp_path / "cifar/data_batch_2.bin", 3 * 3073)
    with pytest.raises(UserError, match=r"data_batch_2\.bin .* has 3 of 4 images"):
        dataset_of(tmp_path / "cifar")


@pytest.mark.parametrize("lost", [4, 20_000])
def test_a_truncated_archive_is_named(tmp_path, lost):
    write_cifar(tmp_path / "cifar")
    archive = tmp_path / shutil.make_archive(tmp_path / "a", "gztar", tmp_path, "cifar")
    os.truncate(archive, archive.stat().st_size - lost)
    with pytest.raises(UserError, match=r"a\.tar\.gz is truncated"):
        dataset_of(archive)


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar(tmp_path / "cifar", python=True)
    (tmp_path / "cifar/test_batch").write_bytes(pickle.dumps({"data": Payload()}))
    with pytest.raises(UserError, match="not plain data"):
        dataset_of(tmp_path / "cifar")
    assert not (tmp_path / "ran").exists()


def test_a_label_past_the_last_class_is_refused(tmp_path):
    write_cifar(tmp_path / "cifar")
    (tmp_path / "cifar/test_batch.bin").write_bytes(bytes([10]) + bytes(3072))
    with pytest.raises(UserError, match="labels outside the 10 classes"):
        dataset_of(tmp_path / "cifar")
