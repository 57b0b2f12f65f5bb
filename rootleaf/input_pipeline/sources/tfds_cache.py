"""A prepared data set's arrays in our cache, so that a later start need not import tfds."""

import contextlib
import json
import zipfile
from pathlib import Path

import numpy as np

from rootleaf.files import cache_folder, replacing
from rootleaf.input_pipeline.decoding import digest_of
from rootleaf.input_pipeline.listing import Listing, Sample, array_listing

_VERSION = 2  # raise it when the file's contents change


def _cache_file(folder: Path) -> Path:
    return cache_folder("tfds") / f"{digest_of(bytes(folder))}.zip"


def _stamp(folder: Path) -> str:
    """Return text that changes if the data set is prepared again."""
    stats = {path.name: path.stat() for path in sorted(folder.iterdir())}
    return str([_VERSION, *((name, s.st_size, s.st_mtime_ns) for name, s in stats.items())])


def load_arrays(folder: Path) -> Listing | None:
    """Return what was saved for `folder`, unless it is missing, out of date or damaged."""
    try:
        with zipfile.ZipFile(_cache_file(folder)) as saved:  # reading verifies the checksums
            index = json.loads(saved.read("index.json"))
            if index["stamp"] != _stamp(folder):
                return None
            pixels = np.frombuffer(saved.read("pixels"), np.uint8).reshape(index["shape"])
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return None
    samples = list(map(Sample, index["names"], index["labels"], index["splits"]))
    listing = array_listing(samples, pixels, index["classes"], index["groups"])
    listing.reading, listing.unlabelled = index["reading"], index["unlabelled"]
    return listing


def save_arrays(folder: Path, listing: Listing) -> None:
    assert listing.pixels is not None
    index = {
        "stamp": _stamp(folder),
        "shape": listing.pixels.shape,
        "classes": listing.class_order,
        "groups": listing.groups,
        "reading": listing.reading,
        "unlabelled": listing.unlabelled,
        "names": [sample.name for sample in listing.samples],
        "labels": [sample.label for sample in listing.samples],
        "splits": [sample.split for sample in listing.samples],
    }
    with (
        contextlib.suppress(OSError),  # on a full disk, the next start is only slower
        replacing(_cache_file(folder)) as scratch,
        zipfile.ZipFile(scratch, "w") as saved,
    ):
        saved.writestr("index.json", json.dumps(index))
        saved.writestr("pixels", listing.pixels.reshape(-1).data)
