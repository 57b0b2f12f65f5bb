"""A source made ready: every image checked, labelled, and put in a split."""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.configs import base
from rootleaf.errors import UserError, some, suggestion
from rootleaf.input_pipeline.cache import Entry, ImageCache
from rootleaf.input_pipeline.decoding import Decoder, array_pixel_digest, digest_of, is_dim
from rootleaf.input_pipeline.groups import Grouping, Taxonomy, taxonomy_of
from rootleaf.input_pipeline.listing import (
    SPLITS,
    TRAIN,
    Listing,
    Options,
    Sample,
    Skipped,
)
from rootleaf.input_pipeline.saved_split import Placed, Scoring, follow_saved, needed_for
from rootleaf.input_pipeline.sources.choice import Source, absolute_source, list_source
from rootleaf.input_pipeline.splits import draw_splits

Reader = Callable[[np.ndarray], np.ndarray]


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
    reading: str = ""  # how the source was read, for people
    unlabelled: int = 0  # images for testing or prediction, which were left out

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
                original = first.setdefault(sample.content, sample)
                if original.split != sample.split:
                    found.append((sample.path, original.path))
        return found

    def conflicts(self) -> list[tuple[str, str]]:
        """Return the pairs of copies that have different labels."""
        first: dict[str, Placed] = {}
        pairs = ((first.setdefault(sample.content, sample), sample) for sample in self.samples)
        return [(a.path, b.path) for a, b in pairs if a.label != b.label]

    def copies_of(self, others: Iterable[Placed], *splits: str) -> list[Placed]:
        """Return the images in `splits` that are among `others`, byte for byte or in pixels."""
        known = {digest for other in others for digest in (other.digest, other.content)}
        samples = (sample for sample in self.samples if sample.split in splits)
        return [sample for sample in samples if sample.digest in known or sample.content in known]

    def left_out(self, split: str) -> dict[str, int]:
        """Count, by reason, the images that a score on `split` omits although they may belong.

        Images that the source itself puts in another split are not counted.
        """
        counts = collections.Counter(
            f"in the run's {sample.split} split"
            for sample in self.samples
            if sample.split != split and sample.given_split in ("", split)
        )
        counts.update({"skipped as unusable": len(self.skipped), "unlabelled": self.unlabelled})
        return dict(+counts)


def decoder_for(config: ConfigDict) -> Decoder:
    settings = {name: config.preprocess[name] or usual for name, usual in base.RESIZING.items()}
    side = round(config.image_size / settings["crop_fraction"])
    value_range = tuple(config.preprocess.value_range)
    return Decoder(side, settings["interpolation"], value_range, settings["fit"])


def decode_listing(listing: Listing, config: ConfigDict) -> tuple[list[Entry], Reader]:
    """Check every image before training starts, and return the fastest way to read them."""
    decoder = decoder_for(config)
    shape = decoder.image_size, decoder.image_size, 3
    pixels = listing.pixels
    if pixels is not None:  # small images, which it would be waste to store enlarged
        if pixels.shape[3:] == (3,):
            checked = [Entry(digest_of(image)) for image in pixels]
        else:
            checked = [Entry(digest_of(image), array_pixel_digest(image)) for image in pixels]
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


def _training_classes(
    source: str, samples: Sequence[Placed], listing: Listing, skipped: Sequence[Skipped]
) -> list[str]:
    present = {sample.label for sample in samples if sample.split == TRAIN}
    if len(present) < 2:
        found = f"only the class {min(present)!r}" if present else "no training images"
        why = f" ({len(skipped):,} files were skipped)" if skipped else ""
        raise UserError(f"{source} has {found}{why}. Training needs two classes or more.")
    classes = listing.class_order or sorted(present)
    if listing.keeps_empty_classes:
        return classes[: max(map(int, present)) + 1]
    return [name for name in classes if name in present]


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


def _options(config: ConfigDict, known_classes: Iterable[str], is_inherited: bool) -> Options:
    return Options(
        config.levels or 1,
        config.label_pattern,
        config.image_folder,
        config.ignore,
        {role: title for role, title in config.columns.items() if title},
        frozenset(known_classes),
        is_inherited,
        has_levels=config.levels is not None,
    )


def _reading(listing: Listing, config: ConfigDict) -> str:
    notes = [listing.reading.strip() or "the publisher's classes and splits."]
    if listing.reading and config.ignore:
        notes.append(f"Ignoring {config.ignore}.")
    if listing.unlabelled:
        notes.append(f"Left out {listing.unlabelled:,} unlabelled images.")
    return " ".join(notes)


def _check_entries(source: str, listing: Listing, entries: Sequence[Entry]) -> list[Skipped]:
    """Warn of the files that cannot be used, and return them."""
    pairs = zip(listing.samples, entries, strict=True)
    skipped = listing.skipped + [Skipped(s.name, e.problem) for s, e in pairs if e.problem]
    if skipped:
        details = [f"{path}: {reason}" for path, reason in skipped]
        console.warn(f"Skipped {len(skipped):,} of the files in {source}:", details)
    _check_depth(listing.samples, entries)
    if all(entry.problem for entry in entries):
        raise UserError(f"{source} has no usable image. {skipped[0].path}: {skipped[0].reason}")
    return skipped


def _warn_of_leaks(dataset: Dataset, listed: Sequence[Sample]) -> None:
    first_split: dict[str, str] = {}
    subjects = {
        subject: None
        for sample, placed in zip(listed, dataset.samples, strict=True)
        for subject in sample.subjects
        if first_split.setdefault(subject, placed.split) != placed.split
    }
    if subjects:
        console.warn(
            f"These subjects are in two splits, which flatters the scores: {some(subjects)}"
        )
    if len({sample.content for sample in dataset.samples}) == len(dataset.samples):
        return
    for pairs, problem in (
        (dataset.leaks(), "are in two splits, which flatters the scores"),
        (dataset.conflicts(), "have two different labels"),
    ):
        if pairs:
            details = [f"{a} = {b}" for a, b in pairs]
            console.warn(f"{len(details):,} of the images {problem}:", details, limit=5)


def load_dataset(
    source: Source,
    config: ConfigDict,
    scoring: Scoring | None = None,
    grouping: Grouping | None = None,
    *,
    saved: Sequence[Placed] = (),
    needs_groups: bool = False,
) -> Dataset:
    """`grouping` takes the place of any groups that the source has.

    `saved` is the split of a run that is being continued, which is followed and not drawn again.
    """
    name = absolute_source(source)
    known_classes = scoring.classes if scoring else {sample.label for sample in saved}
    is_inherited = scoring.inherits_fields if scoring else bool(saved)
    listing = list_source(source, _options(config, known_classes, is_inherited))
    reading = _reading(listing, config)
    console.say(f"Read as: {reading}")
    if scoring:
        listing, saved = needed_for(scoring, listing), scoring.saved
    else:  # before the decoding, which may be long
        labels_given = sorted({s.label for s in listing.samples if s.split in ("", TRAIN)})
        taxonomy_of(labels_given, grouping, listing.groups, needs_groups)
    entries, read = decode_listing(listing, config)
    skipped = _check_entries(name, listing, entries)

    usable = [i for i, entry in enumerate(entries) if not entry.problem]
    usable.sort(key=lambda i: (entries[i].digest, listing.samples[i].label))
    listed, entries = [listing.samples[i] for i in usable], [entries[i] for i in usable]

    def placed(splits: Sequence[str]) -> list[Placed]:
        rows = zip(listed, splits, entries, strict=True)
        return [
            Placed(s.name, s.label, split, s.split, e.digest, e.pixel_digest)
            for s, split, e in rows
        ]

    if scoring or saved:
        assigned = follow_saved(placed([""] * len(listed)), saved, scoring is not None)
    else:
        assigned = draw_splits(listed, entries, config)
    samples = placed(assigned)

    members = collections.defaultdict(list)
    for i, split in enumerate(assigned):
        members[split].append(i)
    classes = scoring.classes if scoring else _training_classes(name, samples, listing, skipped)
    order = np.array(usable)
    dataset = Dataset(
        name,
        classes,
        samples,
        _label_numbers(samples, classes),
        {split: np.array(members[split], np.int32) for split in SPLITS if split in members},
        lambda rows: read(order[rows]),
        skipped,
        scoring.taxonomy
        if scoring
        else taxonomy_of(classes, grouping, listing.groups, needs_groups),
        reading,
        listing.unlabelled,
    )
    _warn_of_leaks(dataset, listed)
    return dataset
