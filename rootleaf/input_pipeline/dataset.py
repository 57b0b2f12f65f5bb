"""A source made ready: every image checked, labelled, and put in a split."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError, some, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.cache import Entry, ImageCache
from rootleaf.input_pipeline.decoding import Decoder, digest_of, is_dim
from rootleaf.input_pipeline.groups import Grouping, Taxonomy, read_groups, taxonomy_of
from rootleaf.input_pipeline.listing import (
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Listing,
    Sample,
    Skipped,
)
from rootleaf.input_pipeline.sources.choice import absolute_source, list_source
from rootleaf.input_pipeline.splits import assign_splits

Reader = Callable[[np.ndarray], np.ndarray]


class Placed(NamedTuple):
    """One line of a run's saved split."""

    path: str
    label: str
    split: str
    given_split: str
    digest: str


class Scoring(NamedTuple):
    """What it takes to load data for a trained run, rather than for training."""

    classes: list[str]
    taxonomy: Taxonomy | None
    saved: Sequence[Placed]
    splits: Sequence[str]  # the first of these that exists will be scored


@dataclasses.dataclass(frozen=True)
class Dataset:
    source: str
    classes: list[str]
    samples: list[Placed]
    labels: np.ndarray  # int32, one for each sample
    splits: dict[str, np.ndarray]  # sample numbers, in an order that only content decides
    read: Reader  # sample numbers to inputs: uint8 [samples, size, size, 3] for images
    skipped: list[Skipped]
    taxonomy: Taxonomy | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.read(np.zeros(1, int)).shape[1:]

    def fingerprint(self) -> str:
        """Identify the content: not where it is, what its files are called, or their order."""
        content = sorted(f"{s.digest} {s.split} {s.label}" for s in self.samples)
        return digest_of(json.dumps([self.classes, content]).encode())

    def subset(self, rows: np.ndarray) -> "Dataset":
        """Keep the samples numbered `rows`, which must rise."""
        splits = {name: np.flatnonzero(np.isin(rows, own)) for name, own in self.splits.items()}
        return dataclasses.replace(
            self,
            samples=[self.samples[row] for row in rows.tolist()],
            labels=self.labels[rows],
            splits={name: own.astype(np.int32) for name, own in splits.items() if len(own)},
            read=lambda numbers: self.read(rows[numbers]),
        )

    def first_of(self, *splits: str) -> str | None:
        return next((split for split in splits if split in self.splits), None)

    def leaks(self) -> list[tuple[str, str]]:
        """Return each held-out file that has a copy in an earlier split, with that copy."""
        first: dict[str, Placed] = {}
        found = []
        for rows in self.splits.values():
            for sample in (self.samples[row] for row in rows.tolist()):
                original = first.setdefault(sample.digest, sample)
                if original.split != sample.split:
                    found.append((sample.path, original.path))
        return found

    def conflicts(self) -> list[tuple[str, str]]:
        """Return the pairs of identical files that have different labels."""
        pairs = itertools.pairwise(self.samples)  # they are in order of digest
        return [(a.path, b.path) for a, b in pairs if a.digest == b.digest and a.label != b.label]


def decoder_for(config: ConfigDict) -> Decoder:
    preprocess = config.preprocess
    side = round(config.image_size / preprocess.crop_fraction)
    return Decoder(side, preprocess.interpolation, tuple(preprocess.value_range), preprocess.fit)


def decode_listing(listing: Listing, config: ConfigDict) -> tuple[list[Entry], Reader]:
    """Check every image before training starts, and return the fastest way to read them."""
    decoder = decoder_for(config)
    shape = decoder.image_size, decoder.image_size, 3
    pixels = listing.pixels
    if pixels is not None:  # small images, which it would be waste to store enlarged
        checked = [Entry(digest_of(image)) for image in pixels]
        if pixels.shape[1:] == shape:
            return checked, lambda rows: pixels.take(rows, 0)
        return checked, lambda rows: np.stack([decoder.resize_array(pixels[row]) for row in rows])

    cache = ImageCache(decoder)
    entries = cache.fill(listing, config.cache_limit_gb * 1e9)

    def decode_again(row: int) -> np.ndarray:
        decoded = decoder.attempt(listing.fetch(row))
        if decoded.pixels is None or decoded.digest != entries[row].digest:
            raise UserError(f"{listing.samples[row].name} changed during the run. Put it back.")
        return decoded.pixels

    if entries and all(entry.row is not None or entry.problem for entry in entries):
        return entries, cache.reader(entries, decode_again)
    console.say("The images are too large to cache, so they are decoded as they are read.")
    return entries, lambda rows: np.stack([decode_again(row) for row in rows.tolist()])


def _check_depth(samples: Sequence[Sample], entries: Sequence[Entry]) -> None:
    peaks = {s.name: e.peak for s, e in zip(samples, entries, strict=True) if e.peak is not None}
    if is_dim(*peaks.values()):
        peak = max(peaks.values())
        raise UserError(
            f"The 16-bit images ({some(peaks, 2)}) have no value over {peak} of 65535, so they "
            "would be nearly black. Give black and white for all of them, for example "
            f"--config.preprocess.value_range=0,{2 ** max(peak, 1).bit_length() - 1}"
        )


def _saved_splits(samples: Sequence[Placed], saved: Sequence[Placed]) -> list[str]:
    """Put known images where the run had them. New ones were never trained on, so are held out."""
    known = {(sample.digest, sample.given_split): sample.split for sample in saved}
    splits = [known.get((s.digest, s.given_split), s.given_split) for s in samples]
    held_out = VALIDATION if VALIDATION in splits and TEST not in splits else TEST
    return [split or held_out for split in splits]


def _needed_for(scoring: Scoring, listing: Listing) -> Listing:
    """Leave out the source's other splits, so that scoring does not decode the training images."""
    given = {sample.split for sample in listing.samples}
    for split in scoring.splits:
        origins = given & {split, "", *(s.given_split for s in scoring.saved if s.split == split)}
        if origins:
            return listing.subset([i for i, s in enumerate(listing.samples) if s.split in origins])
    return listing


def _training_classes(
    source: str, samples: Sequence[Placed], listing: Listing, skipped: Sequence[Skipped]
) -> list[str]:
    present = {sample.label for sample in samples if sample.split == TRAIN}
    classes = [name for name in listing.class_order or sorted(present) if name in present]
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no training images"
        why = f" ({len(skipped):,} files were skipped)" if skipped else ""
        raise UserError(f"{source} has {found}{why}. Training needs two classes or more.")
    return classes


def _label_numbers(samples: Sequence[Placed], classes: Sequence[str]) -> np.ndarray:
    numbers = {name: i for i, name in enumerate(classes)}
    unknown = {sample.label: sample for sample in samples if sample.label not in numbers}
    if unknown:
        label, sample = next(iter(unknown.items()))
        raise UserError(
            f"There are classes that training lacks: {some(unknown)} (as in {sample.path})."
            f"{suggestion(label, classes)} Rename or remove them. Training has {some(classes)}."
        )
    return np.array([numbers[sample.label] for sample in samples], np.int32)


def load_dataset(
    source: PathLike,
    config: ConfigDict,
    scoring: Scoring | None = None,
    grouping: Grouping | None = None,
) -> Dataset:
    """`grouping` stands in for the file that `config.groups` names."""
    source = absolute_source(source)
    if config.groups and not (scoring or grouping):
        grouping = read_groups(config.groups)
    if config.levels is None:
        nested = grouping.names_are_nested if grouping else config.hierarchy.kind != "flat"
        config.levels = 2 if nested else 1
    listing = list_source(source, config.levels, scoring.classes if scoring else None)
    if scoring:
        listing = _needed_for(scoring, listing)
    else:  # before the decoding, which may be long
        labels_given = sorted({s.label for s in listing.samples if s.split in ("", TRAIN)})
        taxonomy_of(labels_given, grouping, listing.groups, config)
    entries, read = decode_listing(listing, config)
    pairs = list(zip(listing.samples, entries, strict=True))
    skipped = listing.skipped + [Skipped(s.name, e.problem) for s, e in pairs if e.problem]
    if skipped:
        details = [f"{path}: {reason}" for path, reason in skipped]
        console.warn(f"Skipped {len(skipped):,} of the files in {source}:", details)
    _check_depth(listing.samples, entries)

    usable = [i for i, entry in enumerate(entries) if not entry.problem]
    if not usable:
        raise UserError(f"{source} has no usable image. {skipped[0].path}: {skipped[0].reason}")
    usable.sort(key=lambda i: (entries[i].digest, pairs[i][0].label))
    samples = [
        Placed(s.name, s.label, "", s.split, e.digest) for s, e in (pairs[i] for i in usable)
    ]
    if scoring is None:
        _, labels, _, given, digests = zip(*samples, strict=True)
        assigned = assign_splits(given, labels, digests, config.split, config.seed)
    else:
        assigned = _saved_splits(samples, scoring.saved)
    samples = [s._replace(split=split) for s, split in zip(samples, assigned, strict=True)]

    members = collections.defaultdict(list)
    for i, split in enumerate(assigned):
        members[split].append(i)
    classes = scoring.classes if scoring else _training_classes(source, samples, listing, skipped)
    listed = np.array(usable)
    dataset = Dataset(
        source,
        classes,
        samples,
        _label_numbers(samples, classes),
        {split: np.array(members[split], np.int32) for split in SPLITS if split in members},
        lambda rows: read(listed[rows]),
        skipped,
        scoring.taxonomy if scoring else taxonomy_of(classes, grouping, listing.groups, config),
    )
    for pairs_found, problem in (
        (dataset.leaks(), "are in two splits, which flatters the scores"),
        (dataset.conflicts(), "have two different labels"),
    ):
        if pairs_found:
            details = [f"{a} = {b}" for a, b in pairs_found]
            console.warn(f"{len(details):,} of the images {problem}:", details, limit=5)
    return dataset
