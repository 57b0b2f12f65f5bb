"""Listing the records of a data set that tfds has prepared."""

import collections
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.proto import tf_example_pb2

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import SPLITS, Listing, Sample, array_listing, split_named
from rootleaf.input_pipeline.sources.tfds_catalog import CIFAR, GROUP_KEY
from rootleaf.input_pipeline.sources.tfrecords import TfRecords

_IN_MEMORY_BYTES = 500_000_000
_READ_ROWS = 256


def feature_keys(name: str, info: Any) -> tuple[str, str]:
    """Return the names of the image and of its label."""
    image, label = (info.supervised_keys or ("image", "label"))[:2]
    features = dict(info.features.items())
    if not (
        isinstance(features.get(image), tfds.features.Image | tfds.features.Tensor)
        and isinstance(features.get(label), tfds.features.ClassLabel)
    ):
        raise UserError(f"tfds:{name} does not give one class label for each image.")
    return image, label


def _open_split(builder: Any, split: str) -> Any:
    """Return the split's serialised examples, with random access."""
    described = builder.info.splits[split]
    if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        records = TfRecords(map(Path, described.filepaths))
    else:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split, deserialize_method=raw)
    if len(records) != described.num_examples:
        raise UserError(
            f"{builder.data_dir} has {len(records):,} of its {described.num_examples:,} {split} "
            "images. Delete that folder, and tfds makes it again."
        )
    return records


def _usable_splits(info: Any) -> dict[str, str]:
    """Map tfds's names for splits to ours. One such as "val" counts if "validation" is absent."""
    usable = {}
    for key in info.splits:
        split = split_named(key)
        if key in SPLITS or (split and split not in list(info.splits)):
            usable[key] = split
    return usable


def _in_order(sources: dict[str, Any], title: str) -> Iterator[tuple[str, int, bytes]]:
    """Yield each record, after its split's key and its row."""
    with console.progress(title, sum(map(len, sources.values())), "images") as advance:
        for key, source in sources.items():
            for first in range(0, len(source), _READ_ROWS):
                block = range(first, min(first + _READ_ROWS, len(source)))
                for row, record in zip(block, source.__getitems__(block), strict=True):
                    yield key, row, record
                advance(len(block))


def _fields(record: bytes) -> Any:
    """tfds's parser converts every feature to NumPy, which takes many times as long as this."""
    return tf_example_pb2.Example.FromString(record).features.feature


class _ImageReader:
    """Takes a record's image: an array, or the bytes of an image file."""

    def __init__(self, name: str, info: Any, key: str) -> None:
        self._key, self._feature, self._is_cifar = key, info.features[key], name in CIFAR
        self._is_file = isinstance(self._feature, tfds.features.Image)
        self._parser = tfds.core.example_parser.ExampleParserNp(info.features.get_serialized_info())

    def fit_in_memory(self, count: int) -> bool:
        if self._is_file and not self._is_cifar:
            return False
        shape = self._feature.shape
        if self._feature.np_dtype != np.uint8 or None in shape:
            return False
        return count * np.prod(shape) <= _IN_MEMORY_BYTES

    def __call__(self, record: bytes) -> bytes | np.ndarray:
        if not self._is_file and not self._is_cifar:
            return self._feature.decode_example_np(self._parser.parse_example(record)[self._key])
        content = _fields(record)[self._key].bytes_list.value[0]
        if not self._is_cifar:
            return content
        if self._is_file:  # stock tfds has PNGs. As arrays they have the same digests as ours
            return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))
        return np.frombuffer(content, np.uint8).reshape(self._feature.shape)


def read_listing(name: str, builder: Any) -> Listing:
    info = builder.info
    image_key, label_key = feature_keys(name, info)
    names = info.features[label_key].names
    repeats = collections.Counter(names)
    classes = [f"{text} ({i})" if repeats[text] > 1 else text for i, text in enumerate(names)]
    groups = getattr(dict(info.features.items()).get(GROUP_KEY), "names", None)
    splits = _usable_splits(info)
    sources = {key: _open_split(builder, key) for key in splits}
    image_of = _ImageReader(name, info, image_key)
    in_memory = image_of.fit_in_memory(sum(map(len, sources.values())))
    stamp = f"{builder.data_dir} {builder.data_path.stat().mtime}"

    samples, places, arrays, group_of = [], [], [], {}
    for key, row, record in _in_order(sources, f"Reading {name}"):
        fields = _fields(record)
        label = fields[label_key].int64_list.value[0]
        if label < 0:  # tfds's mark for a withheld label
            continue
        title = f"{key}#{row}"
        if "file_name" in fields:
            title = fields["file_name"].bytes_list.value[0].decode()
        samples.append(Sample(title, classes[label], splits[key], f"{stamp} {key} {row}"))
        places.append((key, row))
        if groups:
            group_of[classes[label]] = groups[fields[GROUP_KEY].int64_list.value[0]]
        if in_memory:
            arrays.append(np.asarray(image_of(record)))
    if not samples:
        raise UserError(
            f"tfds:{name} has no labelled train, validation or test split. "
            f"Its splits are {', '.join(info.splits)}."
        )

    def fetch(index: int) -> bytes | np.ndarray:
        key, row = places[index]
        return image_of(sources[key][row])

    if name == "tf_flowers":  # stock tfds numbers the flowers in another order than we do
        classes.sort()
    listing = Listing(samples, fetch, classes, groups=group_of)
    if in_memory:
        listing = array_listing(samples, np.stack(arrays), classes, group_of)
    listing.unlabelled = sum(map(len, sources.values())) - len(samples)
    if unread := [key for key in info.splits if key not in splits]:
        listing.reading = f"the publisher's classes and splits. Not read: {', '.join(unread)}."
    return listing


def read_folder(name: str, folder: Path) -> Listing:
    return read_listing(name, tfds.builder_from_directory(folder))
