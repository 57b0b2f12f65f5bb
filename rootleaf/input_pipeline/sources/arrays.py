"""Images and labels as arrays: in memory, or in an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.decoding import rgb_pixels
from rootleaf.input_pipeline.listing import TEST, TRAIN, Listing, Sample, array_listing
from rootleaf.input_pipeline.names import class_name, split_named, words

Arrays = Sequence[Any] | Mapping[str, Any]  # (images, labels), or such pairs by split

_MOST_CLASSES = 100_000
_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_FORMS = '(images, labels), or a dict such as {"train": (images, labels), "test": (images, labels)}'


def _check_images(images: np.ndarray, what: str) -> np.ndarray:
    """Return uint8 [N, height, width, channels]."""
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim != 4 or not images.size or images.shape[3] not in (1, 3, 4):
        is_channels_first = images.ndim == 4 and images.shape[1] in (1, 3, 4)
        hint = " Put the channels last: images.transpose(0, 2, 3, 1)." if is_channels_first else ""
        raise UserError(
            f"{what} have the shape {images.shape}, but must be [N, height, width] or "
            f"[N, height, width, 3].{hint}"
        )
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind in "iu" and images.min() >= 0 and 1 < images.max() <= 255:
        return images.astype(np.uint8)  # as from nested lists
    raise UserError(
        f"{what} are {images.dtype}, but must be uint8 from 0 to 255. Give them before any "
        "normalisation. For values from 0 to 1: (images * 255).round().astype('uint8')."
    )


def _images(images: Any, what: str) -> np.ndarray | list[np.ndarray]:
    """Return one array, or a list if the images differ in size."""
    if not isinstance(images, list | tuple):
        return _check_images(np.asarray(images), what)
    try:
        arrays = [rgb_pixels(i) if isinstance(i, Image.Image) else np.asarray(i) for i in images]
    except Exception as error:  # a closed file, or rows of unequal length
        raise UserError(f"{what} cannot be read as arrays: {error!r}.") from error
    if len({array.shape for array in arrays}) < 2:
        return _check_images(np.array(arrays), what)
    return [_check_images(array[None], what)[0] for array in arrays]


def _labels(labels: Any, what: str) -> list[Any]:
    """Return whole numbers, or names."""
    try:
        values = np.asarray(labels, None if hasattr(labels, "dtype") else object)
    except ValueError as error:
        raise UserError(f"{what} cannot be read as an array: {error}.") from error
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        hint = " If they are one-hot, give labels.argmax(1)." if values.ndim == 2 else ""
        raise UserError(f"{what} have the shape {values.shape}, but must be [N].{hint}")
    items = [v.item() if hasattr(v, "item") else v for v in values.tolist()]
    items = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in items]
    if all(isinstance(item, str) and item for item in items):
        return [class_name(item) for item in items]
    for item in items:
        if not (isinstance(item, int | float) and float(item).is_integer()):
            raise UserError(f"{what} hold {item!r}, but must be all whole numbers or all names.")
    return [int(item) for item in items]


def _numbered_classes(labels: set[int]) -> list[str]:
    if min(labels) < 0 or max(labels) >= _MOST_CLASSES:
        raise UserError(
            f"The labels run from {min(labels)} to {max(labels)}, but a number is the index of an "
            f"output, from 0 to {_MOST_CLASSES - 1:,}. For names, give labels.astype(str)."
        )
    return [str(label) for label in range(max(labels) + 1)]


def _pairs_by_name(arrays: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Pair up names such as x_train and y_train, or images and labels."""
    keys: dict[tuple[str, int], str] = {}
    for key in arrays:
        sides = [i for i, kind in enumerate((_IMAGE_WORDS, _LABEL_WORDS)) if kind & {*words(key)}]
        split = split_named(key)
        is_plain = sides and len(words(key)) == (2 if split else 1)
        if is_plain and keys.setdefault((split, sides[0]), key) != key:
            raise UserError(f"Both {keys[split, sides[0]]} and {key} could be meant. Keep one.")
    splits = dict.fromkeys(split for split, _ in keys)
    if not keys or any((s, 0) not in keys or ((s, 1) not in keys and s != TEST) for s in splits):
        raise UserError(
            f"The arrays are named {some(arrays, 10)}, but must be pairs such as images and "
            "labels, x_train and y_train, or test_images and test_labels."
        )
    return {s: (arrays[keys[s, 0]], arrays[keys[s, 1]] if (s, 1) in keys else None) for s in splits}


def _pairs(source: Arrays) -> dict[str, Any]:
    if not isinstance(source, Mapping):
        return {"": source}
    if not all(isinstance(key, str) for key in source):
        raise UserError(f"The data must be {_FORMS}.")
    if any((_IMAGE_WORDS | _LABEL_WORDS) & {*words(key)} for key in source):
        return _pairs_by_name(source)
    pairs = {split_named(key): pair for key, pair in source.items()}
    if "" in pairs or len(pairs) < len(source) or not pairs:
        raise UserError(f"The splits are {some(source)}, but must be train, validation or test.")
    return pairs


def list_arrays(source: Arrays) -> Listing:
    return _list_pairs(_pairs(source))


def _list_pairs(pairs: Mapping[str, Any]) -> Listing:
    samples, parts, values, unlabelled = [], [], set(), 0
    for split, pair in pairs.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError(f"The data is a {type(pair).__name__}, but must be a path, {_FORMS}.")
        the = f"The {split}".strip()
        images = _images(pair[0], f"{the} images")
        labels = [-1] if pair[1] is None and split == TEST else _labels(pair[1], f"{the} labels")
        if split == TEST and set(labels) == {-1}:  # withheld
            unlabelled += len(images)
            continue
        if len(images) != len(labels):
            raise UserError(f"{the} images number {len(images):,}, but the labels {len(labels):,}.")
        parts.append(images)
        values |= set(labels)
        samples += [Sample(f"{split or 'image'}#{i}", str(v), split) for i, v in enumerate(labels)]
    if len(set(map(type, values))) != 1:
        raise UserError(f"Every split, such as {TRAIN}, needs labels: all numbers or all names.")

    is_numbered = all(isinstance(value, int) for value in values)
    classes = _numbered_classes(values) if is_numbered else sorted(map(str, values))
    pixels: Any
    if all(isinstance(p, np.ndarray) and p[0].shape == parts[0][0].shape for p in parts):
        pixels = np.concatenate(parts)  # a copy, so the caller may go on to change theirs
    else:
        pixels = np.fromiter((image.copy() for part in parts for image in part), object)
    listing = array_listing(samples, pixels, classes, {})
    listing.reading = (
        "arrays; label i is output i." if is_numbered else "arrays, with named labels."
    )
    listing.unlabelled, listing.keeps_empty_classes = unlabelled, is_numbered
    return listing


def list_npz(path: Path) -> Listing:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return _list_pairs(_pairs_by_name(arrays))
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"Cannot read {path} as plain arrays: {error}. Save uint8 images and numbers or "
            "text with numpy.savez; Python objects are never loaded."
        ) from error
