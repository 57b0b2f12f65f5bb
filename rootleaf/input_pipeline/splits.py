"""Holding images out: seeded, stratified, and with copies and subjects kept on one side."""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence

from ml_collections import ConfigDict

from rootleaf.errors import UserError
from rootleaf.input_pipeline.cache import Entry
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, Sample

_DEFAULT_VALIDATION_FRACTION = 0.2
_PAPER_COUNT_TOLERANCE = 0.002  # decoders disagree about a few of the dog and cat files


def _apportion(total: int, sizes: dict[str, int]) -> dict[str, int]:
    """Share `total` in proportion to `sizes`, by largest remainder."""
    shares = {name: divmod(total * size, sum(sizes.values())) for name, size in sizes.items()}
    by_remainder = sorted(shares, key=lambda name: (-shares[name][1], name))
    extra = set(by_remainder[: total - sum(whole for whole, _ in shares.values())])
    return {name: whole + (name in extra) for name, (whole, _) in shares.items()}


def tie_together(digests: Sequence[str], ties: Iterable[Iterable[str]]) -> list[str]:
    """Return a key for each sample, which those with a tie in common share, even at one remove.

    A tie is a pixel digest or a subject. The key is the lowest of the samples' `digests`.
    """
    parent: dict[str, str] = {}

    def key_of(digest: str) -> str:
        while digest in parent:
            parent[digest] = parent.get(parent[digest], parent[digest])  # shortens later searches
            digest = parent[digest]
        return digest

    first_with: dict[str, str] = {}
    for digest, own in zip(digests, ties, strict=True):
        for tie in own:
            low, high = sorted((key_of(digest), key_of(first_with.setdefault(tie, digest))))
            if low != high:
                parent[high] = low
    return list(map(key_of, digests))


def _move(
    splits: list[str],
    labels: Sequence[str],
    keys: Sequence[str],
    *,
    source: str,
    target: str,
    count: int,
    seed: int,
) -> None:
    """Move `count` samples, or as near as leaves each class in `source` and each key whole."""
    by_key = collections.defaultdict(list)
    for i, split in enumerate(splits):
        if split == source:
            by_key[keys[i]].append(i)
    # Ordering by hash makes the split independent of names, of file order and of any library.
    order = sorted(by_key, key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())
    groups = [by_key[key] for key in order]
    sizes = collections.Counter(labels[i] for group in groups for i in group)
    wanted = {name: min(n, sizes[name] - 1) for name, n in _apportion(count, sizes).items()}
    moved = dict.fromkeys(sizes, 0)

    def move_within(group: list[int], limits: Mapping[str, int]) -> None:
        for i in group:
            moved[labels[i]] += 1
        fits = all(moved[labels[i]] <= limits[labels[i]] for i in group)
        for i in group:
            if fits:
                splits[i] = target
            else:
                moved[labels[i]] -= 1

    for group in groups:
        move_within(group, wanted)
    # If each of a class's subjects has more images than its share, the smallest goes all the same.
    all_but_one = {name: size - 1 for name, size in sizes.items()}
    for group in sorted((group for group in groups if len(group) > 1), key=len):
        is_needed = any(wanted[labels[i]] and not moved[labels[i]] for i in group)
        if is_needed and splits[group[0]] == source:
            move_within(group, all_but_one)


def _is_papers_data(config: ConfigDict, labels: Sequence[str]) -> bool:
    total = sum(config.paper_sizes)
    same_classes = {label.casefold() for label in labels} == set(config.paper_classes)
    return same_classes and abs(len(labels) - total) <= _PAPER_COUNT_TOLERANCE * total


def assign_splits(
    given: Sequence[str],
    labels: Sequence[str],
    keys: Sequence[str],
    config: ConfigDict,
    seed: int,
) -> list[str]:
    """Return each sample's split. `given` is the source's, or ""; `config` is `config.split`.

    Samples with one of the `keys` stay on one side.
    """
    splits = [split or TRAIN for split in given]
    if VALIDATION in splits or TRAIN not in splits:
        return splits

    def move(source: str, target: str, count: int) -> None:
        _move(splits, labels, keys, source=source, target=target, count=count, seed=seed)

    fraction = config.validation_fraction
    if fraction is None and _is_papers_data(config, labels):
        _, validation, test = config.paper_sizes
        if TEST not in splits:
            move(TRAIN, TEST, test)
            move(TRAIN, VALIDATION, validation)
        else:  # Intel scenes: the paper divides the published test images
            move(TEST, VALIDATION, round(splits.count(TEST) * validation / (validation + test)))
    elif fraction or (fraction is None and TEST not in splits):
        share = fraction or _DEFAULT_VALIDATION_FRACTION
        move(TRAIN, VALIDATION, max(round(share * splits.count(TRAIN)), len(set(labels))))
    return splits


def draw_splits(
    listed: Sequence[Sample], entries: Sequence[Entry], config: ConfigDict
) -> list[str]:
    """Return each sample's split, with the copies of an image and each subject on one side."""
    _, labels, given, _, subjects = zip(*listed, strict=True)
    keys = [entry.digest for entry in entries]
    if any(subjects) or any(entry.pixel_digest for entry in entries):
        ties = (
            (e.pixel_digest or e.digest, *own) for e, own in zip(entries, subjects, strict=True)
        )
        keys = tie_together(keys, ties)
    splits = assign_splits(given, labels, keys, config.split, config.seed)
    if any(subjects) and set(splits) == {TRAIN} and config.split.validation_fraction != 0:
        raise UserError(
            "No image can be held out while each subject stays on one side and each class stays "
            "in training. Name another column with --config.columns.subject, or give it none."
        )
    return splits
