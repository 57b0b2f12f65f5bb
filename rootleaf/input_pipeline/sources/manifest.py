"""Tables that give images their labels, and perhaps their splits, groups and subjects."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.decoding import Encoded
from rootleaf.input_pipeline.listing import TEST, TRAIN, Listing, Options, Sample, Skipped
from rootleaf.input_pipeline.names import (
    class_name,
    names_container,
    names_image,
    split_named,
    words,
)
from rootleaf.input_pipeline.sources.manifest_columns import Columns
from rootleaf.input_pipeline.sources.manifest_files import Finder, split_of_folder
from rootleaf.input_pipeline.sources.parquet_images import ParquetImages
from rootleaf.input_pipeline.sources.walking import file_stamp
from rootleaf.input_pipeline.tables.labels import MISSING, loosely, spellings
from rootleaf.input_pipeline.tables.table import Table, columns_named, read_table

_UNKNOWN = re.compile(r"(?i)-1|\?+|-|na|none|null|unknown|unlabell?ed")


@dataclasses.dataclass(slots=True)
class _Entry:
    table: Path
    line: int
    column: str  # that holds the image, if that lies inside the table
    name: str
    label: str
    group: str
    split: str
    subjects: tuple[str, ...]


def read_manifest(path: Path, options: Options, limit: int | None = None) -> Table:
    def is_header(cells: list[str]) -> bool:
        named = columns_named(cells, "path", "label", "split", "subject")
        is_given = any(title in cells and words(title) for title in options.columns.values())
        return is_given or len(named) > 1 or (len(cells) > 1 and bool(columns_named(cells, "path")))

    return read_table(path, is_header, limit)


def _is_remark(cells: list[str], name: str) -> bool:
    """Whether a row that names no file is a note or a total, rather than a file that has gone."""
    is_total = any(words(cell)[-1:] in (["total"], ["totals"], ["sum"]) for cell in cells)
    return not names_image(name) and (is_total or (len(cells) == 1 and " " in name))


def _check_one_class_each(table: Table, rows: list[int], labels: list[str]) -> None:
    """Refuse JSON lists, and labels that are other labels joined together."""
    known = set(labels)
    parts = {label: re.split(r" *[|;,] *| ", label) for label in known}
    joined = {label for label in known if len(parts[label]) > 1 and known >= set(parts[label])}
    if 2 * len(joined) < len(known):  # "orange juice" may stand beside "orange" and "juice"
        joined = {label for label in joined if re.search("[|;,]", label)}
    joined |= {label for label in known if re.match(r"""[\[{]+["']|\[\d+, """, label)}
    for row, label in zip(rows, labels, strict=True):
        if label in joined:
            raise table.mistake(
                row,
                f": an image has one class, but this has {label}. Keep one, or to take each "
                "combination as a class, name the column with --config.columns.label.",
            )


def _table_split(path: Path, root: Path) -> str:
    """Return the split that a name such as train.csv or val/labels.csv means, or ""."""
    return split_named(path.stem) or split_of_folder(path.relative_to(root).as_posix())


def _locate(
    table: Table, columns: Columns, splits: list[str], finder: Finder, root: Path
) -> tuple[dict[int, str], list[Skipped]]:
    """Return the name of each row's image, and the rows whose files are missing."""
    cells, own = table.column(columns.path), table.path.relative_to(root).as_posix()
    if table.sheet.image_columns:
        return {row: f"{own}#{cell}" for row, cell in enumerate(cells)}, []
    names, skipped, inside = {}, [], os.path.normpath(root) + os.sep
    for row, (cell, files) in enumerate(zip(cells, finder.find(cells, splits), strict=True)):
        line, all_cells = table.rows[row]
        for text in all_cells:
            if "\n" in text and any(map(names_image, re.findall(r"\.\w+", text))):
                raise table.mistake(row, ": a cell runs over the next rows. Is a quote left open?")
        found = [os.path.normpath(f).removeprefix(inside).replace(os.sep, "/") for f in files]
        found = [name for name in found if not finder.is_ignored(name)]
        if len(found) > 1:
            raise table.mistake(
                row,
                f": {cell} could be {found[0]} or {found[1]}. Name the right folder with "
                "--config.image_folder, or leave the others out with --config.ignore.",
            )
        if found:
            names[row] = found[0]
        elif not (files or finder.is_ignored(cell) or _is_remark(all_cells, cell)):
            skipped.append(Skipped(cell or own, f"line {line}: no such file"))
    return names, skipped


def _labels(
    table: Table,
    columns: Columns,
    names: dict[int, str],
    options: Options,
    folder_labels: Mapping[str, str],
) -> tuple[list[str], str]:
    """Return the images' labels, and their origin if that is no column."""
    if columns.label is not None or columns.one_hot:
        labels = columns.labels(list(names))
        if "label" not in options.columns:
            _check_one_class_each(table, list(names), labels)
        return labels, ""
    if folder_labels:
        return [folder_labels.get(name, "") for name in names.values()], ""
    if options.label_pattern and any(labels := list(map(options.label_in, names.values()))):
        return labels, ", labels from label_pattern"
    folders = [class_name(f"/{name}".split("/")[-2]) for name in names.values()]
    if len(set(folders)) > 1 and not all(map(names_container, set(folders))):
        return folders, ", labels from their folders"
    return [""] * len(names), ", no labels"


def _read(
    table: Table, root: Path, options: Options, folder_labels: Mapping[str, str]
) -> tuple[list[_Entry], list[Skipped], str]:
    """Return the rows that name an image, those that should but do not, and the reading."""
    finder, own_split = Finder(table.path, options), _table_split(table.path, root)
    columns = Columns(table, options, finder, needs_labels=not folder_labels)
    splits = columns.splits()
    names, skipped = _locate(table, columns, [s or own_split for s in splits], finder, root)
    labels, origin = _labels(table, columns, names, options, folder_labels)
    if names and not any(labels) and own_split != TEST and not folder_labels:
        raise UserError(
            f"{table.path} has no labels. Name their column with --config.columns.label, or "
            "find them in the files' names with --config.label_pattern."
        )
    rows = list(names)
    groups = [""] * len(rows) if columns.group is None else table.names(columns.group, rows)
    subjects = [(table.title(i), table.column(i)) for i in columns.subjects]
    embedded = table.title(columns.path) if table.sheet.image_columns else ""
    entries = []
    for (row, name), label, group in zip(names.items(), labels, groups, strict=True):
        split, line = splits[row], table.rows[row].line
        if split is None:
            raise columns.odd_split(row)
        own = tuple(
            f"{title} {loosely(cells[row])}"
            for title, cells in subjects
            if not (MISSING.fullmatch(cells[row]) or _UNKNOWN.fullmatch(cells[row]))
        )
        entries.append(_Entry(table.path, line, embedded, name, label, group, split, own))
    reading = columns.describe() + origin
    if entries and Path(entries[0].name).is_absolute():
        reading += f"; the first image is {entries[0].name}"
    return entries, skipped, reading


def _fill_splits(entries: list[_Entry], root: Path) -> None:
    """Where no column gives splits, the tables' own names may, or else the images' folders."""
    by_table = {path: _table_split(path, root) for path in {entry.table for entry in entries}}
    if len(set(by_table.values())) > 1:
        for entry in entries:
            entry.split = entry.split or by_table[entry.table]
    elif not any(entry.split for entry in entries):
        found = [(split_of_folder(entry.name), entry.label) for entry in entries]
        splits = {split for split, _ in found}
        # If each label has its own folder, then "train" and "test" are classes.
        if "" not in splits and 1 < len(splits) < len(set(found)):
            for entry, (split, _) in zip(entries, found, strict=True):
                entry.split = split


def _class_names(path: Path, entries: list[_Entry]) -> dict[str, str]:
    """Map cells to classes. A label such as -1 or "unknown" that training lacks is withheld."""
    spelt = spellings(path, (entry.label for entry in entries))
    trained = {spelt[entry.label] for entry in entries if entry.split in ("", TRAIN)}
    if {"-1", "0", "1", "2"} <= trained and "-2" not in trained:
        raise UserError(
            f"In {path}, the label -1 could be a class or mean that there is none. "
            "Give that class a name, or leave those cells empty."
        )
    withheld = {name for name in spelt.values() if _UNKNOWN.fullmatch(name)} - trained
    withheld |= {name for name in trained if name.lower() in ("unlabeled", "unlabelled")}
    return {cell: "" if name in withheld else name for cell, name in spelt.items()}


def _labelled(entries: list[_Entry]) -> tuple[list[_Entry], list[_Entry]]:
    """Return each image once for each of its splits, with its class; and those that have none."""
    labels = _class_names(entries[0].table, entries)
    groups = spellings(entries[0].table, (entry.group for entry in entries))
    has_groups = any(groups.values())
    first_of: dict[str, _Entry] = {}
    labelled: dict[tuple[str, str], _Entry] = {}
    unlabelled = []
    for entry in entries:
        label, group = labels[entry.label], groups[entry.group]
        if not label or (has_groups and not group):
            unlabelled.append(entry)
            continue
        entry.label, entry.group = f"{group}/{label}" if group else label, group
        first = first_of.setdefault(entry.name, entry)
        if entry.label != first.label:
            where = "" if first.table == entry.table else f"{first.table}, "
            raise UserError(
                f"{entry.table}, line {entry.line} labels {entry.name} {entry.label!r}, but "
                f"{where}line {first.line} labels it {first.label!r}. Keep one of them."
            )
        labelled.setdefault((entry.name, entry.split), entry)
    return list(labelled.values()), unlabelled


def list_tables(
    paths: Sequence[Path],
    root: Path,
    options: Options,
    folder_labels: Mapping[str, str] | None = None,
) -> Listing:
    """Read the tables at `paths` as one source. The samples' names start at `root`.

    `folder_labels`, by image, serve a table that gives only splits or subjects.
    """
    entries, skipped = [], []
    orders: list[list[str]] = []
    readings = collections.defaultdict(list)
    for path in paths:
        table = read_manifest(path, options)
        own_entries, own_skipped, reading = _read(table, root, options, folder_labels or {})
        entries += own_entries
        skipped += own_skipped
        readings[reading].append(path.relative_to(root).as_posix())
        orders += table.sheet.class_names.values()
    del table  # a long one takes more memory than all that follows
    if not entries:
        example = " ({}, {})".format(*skipped[0]) if skipped else ""
        raise UserError(
            f"{paths[0]} names no image that exists{example}. "
            f"Paths are relative to {paths[0].parent}, or to --config.image_folder."
        )
    _fill_splits(entries, root)
    entries, unlabelled = _labelled(entries)
    if not entries:
        raise UserError(f"{paths[0]} gives no labelled image. Fill in the labels.")
    withheld = sum(entry.split == TEST for entry in unlabelled)
    skipped += [Skipped(e.name, f"line {e.line}: no label") for e in unlabelled if e.split != TEST]

    images, table_stamp = ParquetImages(), functools.cache(file_stamp)

    def stamp(entry: _Entry) -> str:
        if entry.column:
            return f"{table_stamp(entry.table)} {entry.column} {entry.line}"
        return file_stamp(os.path.join(root, entry.name))  # noqa: PTH118

    def fetch(index: int) -> Encoded:
        entry = entries[index]
        if entry.column:
            return images.read(entry.table, entry.column, entry.line - 1)
        return root / entry.name

    classes = {entry.label: entry.group for entry in entries}
    nested = [label for label in classes if options.levels == 2 and "/" in label.strip("/")]
    return Listing(
        [Sample(e.name, e.label, e.split, stamp(e), e.subjects) for e in entries],
        fetch,
        class_order=next((order for order in orders if classes.keys() <= set(order)), None),
        skipped=skipped,
        groups={label: classes[label] or label.partition("/")[0] for label in nested},
        reading="".join(f"{some(names, 3)}: {text}. " for text, names in readings.items()),
        unlabelled=withheld,
    )
