"""Noticing segmentation masks among photos, whatever they are called."""

import collections
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rootleaf.errors import UserError
from rootleaf.input_pipeline.decoding import Decoder
from rootleaf.input_pipeline.listing import Sample
from rootleaf.input_pipeline.names import names_masks
from rootleaf.input_pipeline.sources.walking import ignoring

_SURVEYED = 1000
_SMALLEST_SHARE = 0.02
_MOST_CLASSES = 4  # among more, no class is taken for the masks of another
_OPENED = 4
_LARGEST_MASK_BYTES = 500_000  # flat colours pack well


def looks_like_mask(path: Path) -> bool:
    """Whether a few flat colours fill the image, allowing for a JPEG's ringing."""
    is_packed = not path.name.lower().endswith((".bmp", ".tif", ".tiff", ".pgm", ".ppm"))
    if is_packed and path.stat().st_size > _LARGEST_MASK_BYTES:
        return False
    pixels = Decoder(64, "nearest").attempt(path).pixels
    if pixels is None:
        return False
    counts = np.sort(np.unique(pixels @ np.array([1, 256, 65536]), return_counts=True)[1])
    black_or_white = np.mean((pixels < 24).all(-1) | (pixels > 231).all(-1))
    return bool(counts[-12:].sum() >= 0.98 * counts.sum() or black_or_white >= 0.98)


def _patterns(path: str) -> Iterator[str]:
    """Yield the `ignore` patterns that could set this file's kind apart."""
    *folders, name = path.split("/")
    yield from folders
    stem, _, extension = name.rpartition(".")
    if suffix := re.search(r"([-_. ]?[^\W\d_]+)(_\d)?$", stem):
        yield f"*{suffix[1]}[._]*"
    if prefix := re.match(r"[^\W\d_]+[-_. ]?", stem):
        yield f"{prefix[0]}*.*"
    yield f"*.{extension}"


def _twin_key(path: str) -> tuple[str, ...]:
    """A photo and its mask share their number, or else the start of their name."""
    stem = path.rpartition("/")[2].rsplit(".", 1)[0]
    return tuple(re.findall(r"\d+", stem) or re.split(r"[_.\- ]", stem)[:1])


def _twins(samples: Sequence[Sample], pattern: str, by_class: bool) -> list[tuple[str, str]]:
    """Pair the files that match with those that do not, if most have such a twin."""
    matches, inside, outside = ignoring(pattern), [], {}
    for sample in samples:
        key = sample.split, sample.label if by_class else "", _twin_key(sample.name)
        if matches(sample.name):
            inside.append((sample.name, key))
        else:
            outside[key] = sample.name
    pairs = [(name, outside[key]) for name, key in inside if key in outside]
    return pairs if 2 * len(pairs) > len(inside) else []


def check_no_masks(root: Path, samples: Sequence[Sample]) -> None:
    """Refuse files of one kind that pair up with the others, and look or are named like masks."""
    survey = random.Random(0).sample(samples, min(len(samples), _SURVEYED))
    sizes = collections.Counter(sample.label for sample in survey)
    kinds = collections.defaultdict(list)
    for sample in survey:
        for pattern in dict.fromkeys(_patterns(sample.name)):
            kinds[pattern].append(sample)

    for pattern, members in sorted(kinds.items(), key=lambda kind: not names_masks(kind[0])):
        if not max(2, _SMALLEST_SHARE * len(survey)) <= len(members) < len(survey):
            continue
        by_class = len(members) < sum(sizes[label] for label in {s.label for s in members})
        # A whole "class" may be the masks of another if the true classes lie below, as in x/oak.
        is_nested = Path(members[0].name).parent.name != members[0].label
        if not by_class and not (is_nested and len(sizes) <= _MOST_CLASSES):
            continue
        # A class may be called "mask", so there the name is not enough.
        is_named = by_class and names_masks(pattern)
        if not is_named and not all(looks_like_mask(root / s.name) for s in members[:_OPENED]):
            continue
        pairs = _twins(samples, pattern, by_class)
        photos = (not looks_like_mask(root / twin) for _, twin in pairs[:_OPENED])
        if pairs and (is_named or all(photos)):
            raise UserError(
                f"{root} seems to hold masks beside its photos: {pairs[0][0]} goes with "
                f"{pairs[0][1]}. Leave them out with --config.ignore='{pattern}'. "
                "To train on both, list them in a table."
            )
