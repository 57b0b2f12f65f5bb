"""Holding images out: seeded, stratified, and with identical files kept on one side."""

import collections
import hashlib
from collections.abc import Sequence

from ml_collections import ConfigDict

from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION

_DEFAULT_VALIDATION_FRACTION = 0.2
_PAPER_COUNT_TOLERANCE = 0.002  # decoders disagree about a few of the dog and cat files


def _apportion(total: int, sizes: dict[str, int]) -> dict[str, int]:
    """Share `total` in proportion to `sizes`, by largest remainder."""
    shares = {name: divmod(total * size, sum(sizes.values())) for name, size in sizes.items()}
    by_remainder = sorted(shares, key=lambda name: (-shares[name][1], name))
    extra = set(by_remainder[: total - sum(whole for whole, _ in shares.values())])
    return {name: whole + (name in extra) for name, (whole, _) in shares.items()}


def _move(
    splits: list[str],
    labels: Sequence[str],
    digests: Sequence[str],
    *,
    source: str,
    target: str,
    count: int,
    seed: int,
) -> None:
    """Move `count` samples, or as near as leaves each class in `source` and copies together."""
    copies = collections.defaultdict(list)
    for i, split in enumerate(splits):
        if split == source:
            copies[digests[i]].append(i)
    sizes = collections.Counter(labels[i] for group in copies.values() for i in group)
    wanted = {name: min(n, sizes[name] - 1) for name, n in _apportion(count, sizes).items()}
    # Ordering by hash makes the split independent of names, of file order and of any library.
    for digest in sorted(copies, key=lambda d: hashlib.sha256(f"{seed} {d}".encode()).digest()):
        group = copies[digest]
        label = labels[group[0]]
        if len(group) <= wanted[label] and all(labels[i] == label for i in group):
            wanted[label] -= len(group)
            for i in group:
                splits[i] = target


def _is_papers_data(config: ConfigDict, labels: Sequence[str]) -> bool:
    total = sum(config.paper_sizes)
    same_classes = {label.casefold() for label in labels} == set(config.paper_classes)
    return same_classes and abs(len(labels) - total) <= _PAPER_COUNT_TOLERANCE * total


def assign_splits(
    given: Sequence[str],
    labels: Sequence[str],
    digests: Sequence[str],
    config: ConfigDict,
    seed: int,
) -> list[str]:
    """Return each sample's split. `given` is the source's, or ""; `config` is `config.split`."""
    splits = [split or TRAIN for split in given]
    if VALIDATION in splits or TRAIN not in splits:
        return splits

    def move(source: str, target: str, count: int) -> None:
        _move(splits, labels, digests, source=source, target=target, count=count, seed=seed)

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
