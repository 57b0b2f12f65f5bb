"""Which folders are wrappers, which are splits, and which are classes."""

import string
from collections.abc import Collection, Iterator
from pathlib import Path

from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.listing import TEST, TRAIN, Sample
from rootleaf.input_pipeline.names import names_container, names_unlabelled, split_named
from rootleaf.input_pipeline.sources.walking import Folder


def _is_class(folder: Folder, known: Collection[str]) -> bool:
    """CIFAR-100 has a class named "train" inside a split of that name."""
    holds_classes = any(child.name in known for child in folder.children)
    return folder.name in known and not (split_named(folder.name) and holds_classes)


def unwrap(folder: Folder, levels: int, known: Collection[str]) -> Folder:
    """Step through folders that hold only one other, as unpacking an archive leaves them."""
    while len(folder.children) == 1:
        (child,) = folder.children
        wraps = child.height >= levels and (len(child.children) > 1 or not child.images)
        if not wraps or _is_class(child, known) or len(folder.images) > child.count():
            break
        folder = child
    return folder


def _check_one_folder_each(root: Path, splits: list[Folder]) -> None:
    """Folders such as val and valid, or train and train_masks, are not ours to merge."""
    first: dict[str, Folder] = {}
    for folder in splits:
        split = split_named(folder.name)
        if first.setdefault(split, folder) is not folder and (split != TEST or folder.height):
            raise UserError(
                f"Both {root / first[split].path} and {folder.name} look like the {split} split. "
                f"Merge them, or leave one out, as with --config.ignore='{folder.name}'."
            )


def find_splits(root: Path, top: Folder, levels: int, known: Collection[str]) -> list[Folder]:
    """Return the split folders in `top`, training first. A class may be called "train" too."""
    children = [c for c in top.children if not names_unlabelled(c.name)]
    named = [c for c in children if split_named(c.name) and not _is_class(c, known)]
    named.sort(key=lambda child: split_named(child.name) != TRAIN)
    others = [child for child in children if child not in named]
    nested = [child for child in named if child.height >= levels]
    if not named:
        return []
    outweighs = max(child.count() for child in named) > sum(child.count() for child in others)
    if len({split_named(child.name) for child in named}) > 1:
        is_plain = outweighs or all(names_container(child.name) for child in others)
        if is_plain or len({split_named(child.name) for child in nested}) > 1:
            _check_one_folder_each(root, named)
            return named
    has_train = split_named(named[0].name) == TRAIN
    if not others:
        return named if has_train and len(named) == 1 else []
    for child in named:
        inner = {folder.name for folder in child.children} if child in nested else set()
        holds_classes = any(f.name in inner for f in others) or (len(inner) > 1 and outweighs)
        if holds_classes or (not has_train and names_container(child.name)):
            raise UserError(
                f"{root / child.path} could be a split, or a class beside {others[0].name}. If "
                "it is a split, move the classes into a folder named train, or leave out the "
                "other folders with --config.ignore. If it is a class, give it another name."
            )
    return []


def class_folders(folder: Folder, levels: int) -> Iterator[tuple[str, Folder]]:
    for child in folder.children:
        if levels == 1:
            yield child.name, child
        else:
            yield from ((f"{child.name}/{name}", f) for name, f in class_folders(child, levels - 1))


def _inner_splits(folder: Folder) -> Iterator[tuple[str, Folder]]:
    for child in folder.children:
        if split := split_named(child.name):
            yield split, child
        else:
            yield from _inner_splits(child)


def samples_of(root: Path, classes: dict[str, Folder], split: str) -> list[Sample]:
    """List the classes' images. With no `split` above them, they may be in CLASS/train."""
    inner = {} if split else {label: list(_inner_splits(f)) for label, f in classes.items()}
    kinds = [{own for own, _ in parts} for parts in inner.values()]
    is_split_inside = any(TRAIN in own and len(own) > 1 for own in kinds)
    if not (is_split_inside or (kinds and all(own == {TRAIN} for own in kinds))):
        return [
            Sample(path, label, split) for label, f in classes.items() for path in f.all_images()
        ]
    if unsplit := [label for label, parts in inner.items() if not parts]:
        raise UserError(
            f"In {root}, some classes have train and test folders, but {some(unsplit)} has none. "
            "Lay every class out alike, or leave that folder out with --config.ignore."
        )
    return [
        Sample(path, label, own)
        for label, parts in inner.items()
        for own, folder in parts
        for path in folder.all_images()
    ]


def check_not_editions(root: Path, classes: Collection[Folder]) -> None:
    """Refuse folders such as colour/CLASS and grey/CLASS, or SITE/train/CLASS.

    Each holds the same named sub-folders, and nothing else. Those may be the real classes.
    """

    def inner_names(folder: Folder) -> frozenset[str]:
        holders = [split for _, split in _inner_splits(folder)] or [folder]
        if any(holder.images for holder in holders):
            return frozenset()
        return frozenset(child.name for holder in holders for child in holder.children)

    outer = sorted({folder.name for folder in classes})
    if len(outer) < 2:
        return
    (names, *others) = {inner_names(folder) for folder in classes}
    named = [name for name in names if not names_container(name)]
    is_series = len({name.strip(string.digits) for name in named}) < 2  # such as day1 and day2
    if not (others or is_series):
        raise UserError(
            f"In {root}, each of {some(outer)} holds "
            f"{some(sorted(named))}, so either could be the classes. For the outer folders, add "
            "--config.levels=1. For the inner, give one of the outer as --data."
        )
