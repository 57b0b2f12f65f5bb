"""A folder of images, labelled by class folders, by the files' names, or by tables."""

import collections
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError, some, suggestion
from rootleaf.input_pipeline.listing import TEST, TRAIN, Listing, Options, Sample, Skipped
from rootleaf.input_pipeline.names import (
    is_one_to_one,
    names_container,
    names_unlabelled,
    split_named,
)
from rootleaf.input_pipeline.sources import folder_tables, layout
from rootleaf.input_pipeline.sources.manifest import list_tables
from rootleaf.input_pipeline.sources.masks import check_no_masks
from rootleaf.input_pipeline.sources.walking import Folder, file_stamp, walk

_NAME_BEFORE_NUMBER = r"^(\D+?)[-_. ]*\d"


def _classes_in(part: Folder, split: str, levels: int, known: Collection[str]) -> dict[str, Folder]:
    """Return the class folders in `part`, or none if its folders say nothing of classes."""
    classes = dict(layout.class_folders(part, levels))
    classes = {c: f for c, f in classes.items() if c in known or not names_unlabelled(c)}
    if any(label in known for label in classes):
        return classes
    has_mostly_loose_images = 2 * len(part.images) > part.count() > 2 * len(classes)
    if has_mostly_loose_images or all(map(names_container, classes)):
        return {}
    # Keras's loader needs a folder round unlabelled images, such as test/unknown.
    if len(classes) == 1 and split == TEST and known and not suggestion(min(classes), known):
        return {}
    return classes


def _by_pattern(
    part: Folder, split: str, by_folder: list[Sample], options: Options
) -> list[Sample]:
    """Label `part` by `label_pattern`, unless that fits few names or only repeats the folders."""
    found = {path: options.label_in(path) for path in part.all_images()}
    pairs = {(sample.label, found[sample.name]) for sample in by_folder}
    agrees = len(pairs) > 1 and is_one_to_one(pairs)
    fits = sum(map(bool, found.values())) > (len(found) / 2 if by_folder else 0)
    if agrees or not fits:
        return []
    splits = {sample.name: sample.split for sample in by_folder}
    return [Sample(path, label, splits.get(path, split)) for path, label in found.items()]


def _no_labels(root: Path, paths: Sequence[str], found: str, options: Options) -> UserError:
    inner = "GROUP/CLASS" if options.levels == 2 else "CLASS"
    message = (
        f"{root} {found}. Lay it out as {root.name}/{inner}/photo.jpg or "
        f"{root.name}/train/{inner}/photo.jpg, or give a table of paths and labels as --data."
    )
    if options.levels == 2:
        return UserError(f"{message} For CLASS folders, give --config.groups=FILE.csv.")
    if not paths:
        return UserError(message)
    if others := sorted({path.split("/")[0] for path in paths if path.count("/") > 1})[1:]:
        message += f" To read just one of its folders, add --config.ignore={','.join(others[:3])}"
    matches = (re.match(_NAME_BEFORE_NUMBER, Path(path).name) for path in paths)
    labels = sorted({match[1] for match in matches if match})
    example = (
        f" would find {some(labels)}" if 1 < len(labels) <= len(paths) / 2 else ", for example"
    )
    return UserError(
        f"{message}\nFor labels in the files' names, give a regular expression whose group finds "
        f"them: --config.label_pattern='{_NAME_BEFORE_NUMBER}'{example}."
    )


def _list_images(
    root: Path, tree: Folder, options: Options
) -> tuple[list[Sample], set[Folder], str]:
    """Return the splits' images, some perhaps unlabelled, the class folders and the reading."""
    levels, known = options.levels, set(options.known_classes)
    known |= {name.split("/")[0] for name in known}
    top = layout.unwrap(tree, levels, known)
    splits = layout.find_splits(root, top, levels, known)
    samples, folders, ways = [], set(), collections.defaultdict(list)
    for folder in splits or [top]:
        split = split_named(folder.name) if splits else ""
        part = layout.unwrap(folder, levels, known)
        classes = _classes_in(part, split, levels, known)
        own = layout.samples_of(root, classes, split)
        if options.label_pattern and (by_name := _by_pattern(part, split, own, options)):
            own, classes = by_name, {}
            ways["labels from label_pattern"].append(part.path)
        elif len(classes) > 1 or known & classes.keys():
            ways["class folders"].append(part.path)
            holders = [part, *part.children] if levels == 2 else [part]
            empty = [f for holder in holders for f in holder.imageless_children if not f.tables]
            if empty:
                names = some(f.path for f in empty)
                console.warn(f"These folders hold no images, so they give no class: {names}")
        samples += own or [Sample(path, "", split) for path in part.all_images()]
        folders |= set(classes.values())
        if split == TRAIN:
            known |= {name for label in classes for name in (label, label.split("/")[0])}
    reading = [f"{way} in {some(paths)}" if any(paths) else way for way, paths in ways.items()]
    labels = sorted({sample.label for sample in samples} - {""})
    return samples, folders, f"{'; '.join(reading)} ({some(labels, 3)}). " if ways else ""


def _check_splits(root: Path, samples: Sequence[Sample], options: Options) -> None:
    """Only a test split may go without labels."""
    labels = collections.defaultdict(set)
    for sample in samples:
        labels[sample.split].add(sample.label)
    is_labelled = any(label for own in labels.values() for label in own)
    for split, own in labels.items():
        found = sorted(own - {""})
        if is_labelled and (options.known_classes or split == TEST or not (split or found)):
            continue
        if not found or (len(found) == 1 and split in ("", TRAIN)):
            paths = [sample.name for sample in samples if sample.split == split]
            problem = f"has only the class {found[0]!r}" if found else "has no class folders"
            if split and not found:
                problem += f" or table for its {split} images, such as {paths[0]}"
            raise _no_labels(root, paths, problem, options)


def list_folder(root: Path, options: Options) -> Listing:
    tree, skipped = walk(root, options.ignore)
    if tree.height < 0:
        tables = [root / name for name in folder_tables.all_tables(tree)]
        if shards := [path for path in tables if path.suffix.lower() == ".parquet"]:
            return list_tables(shards, root, options)
        reason = " ({}: {})".format(*skipped[0]) if skipped else ""
        raise _no_labels(root, [], f"holds no images{reason}", options)

    samples, classes, reading = _list_images(root, tree, options)
    check_no_masks(root, [sample for sample in samples if sample.label])
    if options.levels == 1 and not (options.has_levels or options.known_classes):
        layout.check_not_editions(root, classes)
    samples, groups, from_tables = folder_tables.add_tables(root, tree, samples, classes, options)
    _check_splits(root, samples, options)

    labelled = [sample for sample in samples if sample.label]
    has_test_labels = any(sample.split == TEST for sample in labelled)
    split_of, unlabelled = {sample.name: sample.split for sample in samples}, 0
    used = {sample.name for sample in labelled}
    for path in (path for path in tree.all_images() if path not in used):
        is_for_prediction = any(map(names_unlabelled, path.split("/")[:-1]))
        if is_for_prediction or (split_of.get(path) == TEST and not has_test_labels):
            unlabelled += 1
        elif path in split_of:
            skipped.append(Skipped(path, "no table or pattern gives its label"))
        else:
            skipped.append(Skipped(path, "not in a class folder, or not in a split"))

    if options.levels == 2:
        nested = {s.label for s in labelled if "/" in s.label}
        groups = {label: label.partition("/")[0] for label in nested} | groups
    labelled = [
        Sample(name, label, split, stamp or file_stamp(f"{root}/{name}"), subjects)
        for name, label, split, stamp, subjects in labelled
    ]
    return Listing(
        labelled,
        lambda i: root / labelled[i].name,
        skipped=skipped,
        groups=groups,
        reading=reading + from_tables,
        unlabelled=unlabelled,
    )
