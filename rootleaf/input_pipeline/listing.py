"""What a source says it holds, before anything is decoded."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rootleaf.input_pipeline.decoding import Encoded

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainset", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "valset", "dev"), VALIDATION),
    **dict.fromkeys(("eval", "evaluation", "validationset"), VALIDATION),
    **dict.fromkeys(("test", "testing", "testset", "holdout"), TEST),
}


class Sample(NamedTuple):
    name: str  # for people: a file's path within the source
    label: str
    split: str = ""  # empty if the source gives none
    stamp: str = ""  # changes whenever the content may have; it keys the cache


class Skipped(NamedTuple):
    path: str
    reason: str


@dataclasses.dataclass
class Listing:
    samples: list[Sample]
    fetch: Callable[[int], Encoded]  # the content of a sample
    class_order: list[str] | None = None  # the publisher's, if there is one
    skipped: list[Skipped] = dataclasses.field(default_factory=list)
    pixels: np.ndarray | None = None  # all samples, if the source holds plain arrays in memory
    groups: dict[str, str] = dataclasses.field(default_factory=dict)  # by class, if it gives any

    def subset(self, rows: list[int]) -> "Listing":
        return dataclasses.replace(
            self,
            samples=[self.samples[row] for row in rows],
            fetch=lambda i: self.fetch(rows[i]),
            pixels=None if self.pixels is None else self.pixels[rows],
        )


def array_listing(
    samples: list[Sample], pixels: np.ndarray, classes: list[str], groups: dict[str, str]
) -> Listing:
    return Listing(samples, pixels.__getitem__, classes, pixels=pixels, groups=groups)


def class_name(text: str) -> str:
    """One spelling for a name, whichever way a file system composes its accents."""
    return unicodedata.normalize("NFC", text)


def words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", text))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def split_named(text: str) -> str:
    """Return the split that a name such as "seg_train" or "Valid" means, or ""."""
    found = {_SPLIT_WORDS[word] for word in words(text) if word in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else ""
