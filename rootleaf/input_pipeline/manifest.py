"""A CSV file of paths, labels and perhaps splits."""

import os
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import (
    TEST,
    TRAIN,
    Listing,
    Sample,
    Skipped,
    split_named,
    words,
)
from rootleaf.input_pipeline.manifest_files import Finder
from rootleaf.input_pipeline.manifest_labels import spellings
from rootleaf.input_pipeline.manifest_table import (
    Row,
    Table,
    mentions_image,
    names_image,
    read_table,
)
from rootleaf.input_pipeline.walking import file_stamp

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _path_column(path: Path, table: Table, files: Finder) -> int:
    candidates = table.columns["path"]
    if len(candidates) == 1:
        return candidates[0]
    sample = table.rows[:: len(table.rows) // 200 + 1]
    found = {i: [files.direct(row.cell(i)) for row in sample] for i in candidates}
    if not any(map(any, found.values())):
        found = {i: [[*files.anywhere(row.cell(i)), None][0] for row in sample] for i in candidates}
    counts = {i: sum(map(bool, paths)) for i, paths in found.items()}
    best, *tied = (i for i in candidates if counts[i] == max(counts.values()))
    titles = {i: words(table.header.cell(i)) if table.header else [] for i in candidates}
    if ["path"] in titles.values():
        return next(i for i in (best, *tied, *candidates) if titles[i] == ["path"])
    if any(found[i] != found[best] for i in tied):
        raise UserError(f"{path} has several columns of files. Head the right one 'path'.")
    return best


def _label_column(path: Path, table: Table) -> int:
    candidates = table.columns["label"]
    if not candidates:
        raise UserError(f"{path} has no column of labels. Give it one, headed 'label'.")
    rows = [row for row in table.rows if all(row.cell(i) for i in candidates)]
    values = {i: {row.cell(i) for row in rows} for i in candidates}
    pairs = {tuple(row.cell(i) for i in candidates) for row in rows}
    titles = {i: table.header.cell(i) if table.header else f"column {i + 1}" for i in candidates}
    plain = [i for i in candidates if words(titles[i]) == ["label"]]
    if all(len(found) == len(pairs) for found in values.values()):
        # They say the same thing, so prefer names to numbers.
        return min([*plain, *candidates], key=lambda i: all(v.isdecimal() for v in values[i]))
    if len(plain) == 1:
        return plain[0]
    raise UserError(
        f"In {path}, the labels could be {' or '.join(titles.values())}. "
        "Head the right column 'label'."
    )


def _split(path: Path, table: Table, row: Row, column: int | None) -> str:
    if column is None:
        return ""
    cell, wanted = row.cell(column), "train, validation or test"
    if table.header and column in table.columns["split_flag"]:
        flagged = split_named(table.header.cell(column).lower()[2:].replace("image", ""))
        others = TEST if flagged == TRAIN else TRAIN
        split = {True: flagged, False: others, None: ""}[_FLAGS.get(cell.lower())]
        wanted = "true or false"
    else:
        split = split_named(cell)
    if not split:
        raise UserError(f"{path}, line {row.line}: the split is {cell!r}, but must be {wanted}.")
    return split


def _split_column(table: Table) -> int | None:
    """Return the column of splits. One headed "dataset" or "stage" may hold something else."""
    for column in table.columns["split"] + table.columns["split_flag"]:
        cells = {row.cell(column) for row in table.rows} - {""}
        title = words(table.header.cell(column)) if table.header else []
        if any(map(split_named, cells)) or (cells and not {"dataset", "stage", "phase"} & {*title}):
            return column
    return None


def _is_remark(row: Row, name: str) -> bool:
    """Whether a row that names no file is a note or a total, rather than a file that has gone."""
    is_total = any(words(cell)[-1:] in (["total"], ["totals"], ["sum"]) for cell in row.cells)
    return not names_image(name) and (is_total or sum(map(bool, row.cells)) == 1)


def _locate(
    path: Path, table: Table, label_column: int
) -> tuple[list[tuple[Row, Path]], list[Skipped]]:
    """Return the rows that name a file, each with that file, and those that should but do not."""
    files = Finder(path.parent)
    column = _path_column(path, table, files)
    width = len((table.header or table.rows[0]).cells)
    # Search sub-folders only if the paths do not start here: a missing file has no stand-in.
    anywhere = not any(files.direct(row.cell(column)) for row in table.rows)
    located, skipped = [], []
    for row in table.rows:
        name, where = row.cell(column), f"{path}, line {row.line}"
        if any("\n" in cell.replace("\r", "\n") and mentions_image(cell) for cell in row.cells):
            raise UserError(f"{where}: a cell runs over the next rows. Is a quote left open?")
        found = files.anywhere(name) if anywhere else [*filter(None, [files.direct(name)])]
        if len(found) > 1:
            raise UserError(f"{where}: {name} could be {found[0]} or {found[1]}. Give its path.")
        if found and len(row.cells) > width and label_column == width - 1:
            raise UserError(
                f"{where} has {len(row.cells)} cells where {width} are expected. "
                "Put a name that holds the delimiter in double quotes."
            )
        if found:
            located.append((row, found[0]))
        elif not _is_remark(row, name):
            skipped.append(Skipped(name or path.name, f"line {row.line}: no such file"))
    return located, skipped


def list_manifest(path: Path, levels: int) -> Listing:
    table = read_table(path)
    if not table.columns["path"]:
        raise UserError(f"{path} has no column of image files. Give it one, headed 'path'.")
    label_column, split_column = _label_column(path, table), _split_column(table)
    located, skipped = _locate(path, table, label_column)
    name_columns = [*table.columns["group"][: levels - 1], label_column]
    spelt = {i: spellings(path, (row.cell(i) for row, _ in located)) for i in name_columns}

    samples, paths = [], []
    first_seen: dict[str, tuple[int, str, set[str]]] = {}
    for row, file in located:
        shown = Path(os.path.normpath(file))
        name = (
            shown.relative_to(path.parent) if path.parent in shown.parents else shown
        ).as_posix()
        parts = [spelt[i][row.cell(i)] for i in name_columns]
        if not all(parts):
            skipped.append(Skipped(name, f"line {row.line}: no label"))
            continue
        label, split = "/".join(parts), _split(path, table, row, split_column)
        line, first_label, splits = first_seen.setdefault(name, (row.line, label, set()))
        if label != first_label:
            raise UserError(
                f"{path}, line {row.line} labels {name} {label!r}, but line {line} labels it "
                f"{first_label!r}. Keep one of them."
            )
        if split not in splits:
            splits.add(split)
            samples.append(Sample(name, label, split, file_stamp(file)))
            paths.append(file)

    if not samples:
        example = f" ({skipped[0].path}, {skipped[0].reason})" if skipped else ""
        hint = "Fill in the labels." if located else f"Paths are relative to {path.parent}."
        raise UserError(f"{path} gives no labelled image{example}. {hint}")
    return Listing(samples, paths.__getitem__, skipped=skipped)
