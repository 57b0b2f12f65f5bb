"""What a source says it holds, before anything is decoded."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rootleaf.errors import UserError
from rootleaf.input_pipeline.decoding import Encoded
from rootleaf.input_pipeline.names import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    class_name,
    split_named,
)

__all__ = ["SPLITS", "TEST", "TRAIN", "VALIDATION", "split_named"]


@dataclasses.dataclass(frozen=True)
class Options:
    """The config's fields that say how to read a source."""

    levels: int = 1
    label_pattern: str = ""
    image_folder: str = ""
    ignore: str = ""
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # titles, by role
    known_classes: frozenset[str] = frozenset()  # of the stored run that the data is for
    is_inherited: bool = False  # from that run, so the fields may be meant for another source
    has_levels: bool = False  # whether `levels` was given

    def __post_init__(self) -> None:
        try:
            if self.label_pattern and re.compile(self.label_pattern).groups != 1:
                raise re.error("it needs one group in brackets, round the label")
        except re.error as error:
            raise UserError(f"label_pattern is {self.label_pattern}, but {error}.") from error

    def label_in(self, path: str) -> str:
        """Return what `label_pattern` finds in the file's name, or ""."""
        match = re.search(self.label_pattern, class_name(path.rpartition("/")[2]))
        return (match and match[1]) or ""


class Sample(NamedTuple):
    name: str  # for people: a file's path within the source
    label: str
    split: str = ""  # empty if the source gives none
    stamp: str = ""  # changes whenever the content may have; it keys the cache
    subjects: tuple[str, ...] = ()  # its patient or lesion: images that share one stay together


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
    reading: str = ""  # how the source was read, for people
    unlabelled: int = 0  # images for testing or prediction, which were left out
    keeps_empty_classes: bool = False  # so that the label i is the output i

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
