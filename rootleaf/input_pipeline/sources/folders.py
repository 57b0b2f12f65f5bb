"""Reading classes and splits from how a folder is laid out."""

from collections.abc import Iterator
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.listing import (
    TRAIN,
    Listing,
    Sample,
    Skipped,
    class_name,
    split_named,
    words,
)
from rootleaf.input_pipeline.sources.walking import Folder, file_stamp, walk

_UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"}


def _unwrap(folder: Folder, levels: int, known: frozenset[str] = frozenset()) -> Folder:
    """Step through folders that hold only one other, as unpacking an archive leaves them."""
    while len(folder.children) == 1:
        (child,) = folder.children
        wraps = child.height >= levels and (len(child.children) > 1 or not child.images)
        if not wraps or class_name(child.path.name) in known:
            break
        folder = child
    return folder


def _find_splits(top: Folder, levels: int) -> dict[str, Folder]:
    """Return the split folders in `top`: named like one, and holding class folders."""
    splits: dict[str, Folder] = {}
    for child in top.children:
        split = split_named(child.path.name)
        if split and child.height >= levels:
            if split in splits:
                raise UserError(
                    f"Both {splits[split].path} and {child.path} look like the {split} split. "
                    "Merge them, or move one away."
                )
            splits[split] = child
    if len(splits) != 1:
        return splits

    # One such folder may just be a class with sub-folders: train/steam beside bus and car.
    ((split, only),) = splits.items()
    others = [
        child
        for child in top.children
        if not split_named(child.path.name) and not _UNLABELLED_WORDS & {*words(child.path.name)}
    ]
    if not others and split == TRAIN:
        return splits
    inner = {child.path.name for child in only.children}
    mirrored = any(child.path.name in inner for child in others)
    outweighs = len(inner) > 1 and sum(1 for _ in only.all_images()) > sum(
        1 for child in others for _ in child.all_images()
    )
    if others and (mirrored or outweighs):
        raise UserError(
            f"{only.path} could be a split, or a class beside {others[0].path.name}. If it is a "
            "split, keep only split folders beside it; if a class, move its images up into it."
        )
    return {}


def _classes(folder: Folder, levels: int) -> Iterator[tuple[str, Folder]]:
    for child in folder.children:
        name = class_name(child.path.name)
        if levels == 1:
            yield name, child
        else:
            yield from ((f"{name}/{inner}", f) for inner, f in _classes(child, levels - 1))


def _holds_splits(folder: Folder) -> bool:
    """Whether a class is laid out as CLASS/train and CLASS/test."""
    splits = [split_named(child.path.name) for child in folder.children]
    return not folder.images and all(splits) and TRAIN in splits


def _check_class_names(root: Path, labels: set[str]) -> None:
    """Images directly in train and test folders have their labels elsewhere."""
    splits = {split_named(label) for label in labels}
    manifests = [str(path) for path in (*root.glob("*.csv"), *root.glob("*/*.csv"))]
    if len(splits) > 1 and "" not in splits and manifests:
        raise UserError(
            f"{root} has split folders, but no class folders in them. "
            f"Pass the manifest with their labels as --data; it holds {some(manifests)}."
        )
    if len(labels) == 1 and manifests:
        raise UserError(
            f"{root} has no class folders. Pass a manifest as --data: {some(manifests)}"
        )
    odd = [label for label in labels if _UNLABELLED_WORDS & {*words(label)}]
    if odd := sorted(labels if len(splits) > 1 and "" not in splits else odd):
        console.warn(f"These folders in {root} are taken for classes: {some(odd)}")


def list_folder(root: Path, levels: int, known_classes: list[str] | None = None) -> Listing:
    """List `root/[split/]class/**`, where a class is `levels` folders deep."""
    tree, unusable = walk(root)
    known = frozenset(name.split("/")[0] for name in known_classes or ())
    top = _unwrap(tree, levels, known)
    splits = _find_splits(top, levels)
    if levels == 2 and not splits and _find_splits(top, 1):
        raise UserError(
            f"{root} has splits of class folders, but no group folders. Lay it out as "
            "train/GROUP/CLASS/photo.jpg, or give --config.groups=FILE.csv with class,group rows."
        )
    parts: dict[str, Folder] = {}
    for split in sorted(splits, key=lambda split: split != TRAIN):
        parts[split] = _unwrap(splits[split], levels, known)
        known |= {class_name(child.path.name) for child in parts[split].children}

    def name(path: Path) -> str:
        return path.relative_to(root).as_posix()

    samples, paths, empty = [], [], []
    for split, part in (parts or {"": top}).items():
        groups = part.children if levels == 2 else []
        empty += [name(path) for holder in (part, *groups) for path in holder.empty_children]
        classes = list(_classes(part, levels))
        split_inside = not split and all(_holds_splits(folder) for _, folder in classes)
        for label, folder in classes:
            for holder in folder.children if split_inside else [folder]:
                own_split = split_named(holder.path.name) if split_inside else split
                for path in holder.all_images():
                    samples.append(Sample(name(path), label, own_split, file_stamp(path)))
                    paths.append(path)
    if not samples:
        found = "no images" if tree.height < 0 else "images, but no class folders"
        reason = f" ({name(unusable[0][0])}: {unusable[0][1]})" if unusable else ""
        inner = "GROUP/CLASS" if levels == 2 else "CLASS"
        groups_file = " For CLASS folders, give --config.groups=FILE.csv." * (levels == 2)
        raise UserError(
            f"{root} holds {found}{reason}. Lay it out as {root.name}/{inner}/photo.jpg or "
            f"{root.name}/train/{inner}/photo.jpg, or pass a CSV manifest as --data.{groups_file}"
        )

    _check_class_names(root, {sample.label for sample in samples})
    if empty:
        console.warn(f"These folders hold no images, so they give no class: {some(empty)}")
    used = set(paths)
    for path in tree.all_images():
        if path not in used and not _UNLABELLED_WORDS & {*words(name(path.parent))}:
            unusable.append((path, "not in a class folder" + (" of a split" if splits else "")))
    skipped = [Skipped(name(path), reason) for path, reason in unusable]
    group_of = {s.label: s.label.partition("/")[0] for s in samples} if levels == 2 else {}
    return Listing(samples, paths.__getitem__, skipped=skipped, groups=group_of)
