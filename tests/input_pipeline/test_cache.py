import os

import numpy as np
import pytest
from helpers import dataset_of, picture, save, write_photos

from rootleaf import UserError
from rootleaf.input_pipeline import parallel
from rootleaf.input_pipeline.decoding import Decoder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOTLEAF_CACHE", str(tmp_path / "cache"))
    return write_photos(tmp_path / "data", {"": 4})


@pytest.fixture
def decoded(monkeypatch):
    paths, attempt = [], Decoder.attempt
    monkeypatch.setattr(
        Decoder,
        "attempt",
        lambda self, path, *rest: paths.append(path) or attempt(self, path, *rest),
    )
    return paths


def assert_right(dataset, data, size=8):
    expected = [Decoder(size)(data / sample.path) for sample in dataset.samples]
    np.testing.assert_array_equal(dataset.read(np.arange(len(expected))), expected)


def test_only_new_and_changed_files_are_decoded(data, decoded):
    first = dataset_of(data)
    before = first.read(np.arange(12))
    assert len(decoded) == 12
    decoded.clear()
    changed, old = data / "lime/0.png", (data / "lime/0.png").stat()
    save(changed, picture(99))
    os.utime(changed, ns=(old.st_atime_ns, old.st_mtime_ns))
    added = save(data / "lime/new.png", picture(98))
    second = dataset_of(data)
    assert sorted(decoded) == [changed, added]
    assert_right(second, data)
    np.testing.assert_array_equal(first.read(np.arange(12)), before)  # a run still going


def test_each_size_has_its_own_pixels_and_the_cache_is_private(data, tmp_path):
    for size in (8, 10):
        assert_right(dataset_of(data, image_size=size), data, size)
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_a_cache_that_was_cut_short_is_mended(data, tmp_path):
    dataset_of(data)
    (pixels,) = (tmp_path / "cache").rglob("pixels.bin")
    os.truncate(pixels, 1000)
    assert_right(dataset_of(data), data)


def test_without_a_cache_a_file_that_changes_stops_the_run(data):
    dataset = dataset_of(data, cache_limit_gb=0)
    assert_right(dataset, data)
    save(data / "lime/0.png", picture(99))
    with pytest.raises(UserError, match=r"lime/0\.png changed"):
        dataset.read(np.arange(12))


def test_slabs_keep_their_order_and_read_only_a_little_ahead():
    taken = []
    images = (taken.append(i) or np.full((1, 1), i % 256, np.uint8) for i in range(10_000))
    slabs = parallel.decode_slabs(Decoder(1), images, 7)
    first = next(slabs)
    assert len(taken) < 5000
    values = [decoded.pixels[0, 0, 0] for slab in (first, *slabs) for decoded in slab]
    assert values == [i % 256 for i in range(10_000)]
