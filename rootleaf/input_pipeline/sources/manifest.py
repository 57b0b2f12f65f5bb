"""A CSV file of paths, labels and perhaps splits."""

import os
from collections.abc import Callable
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import (
    Listing,
    Sample,
    Skipped,
    words,
)
from rootleaf.input_pipeline.sources.manifest_columns import Columns
from rootleaf.input_pipeline.sources.manifest_files import Finder
from rootleaf.input_pipeline.sources.walking import file_stamp
from rootleaf.input_pipeline.tables.labels import spellings
from rootleaf.input_pipeline.tables.table import (
    Row,
    Table,
    mentions_image,
    names_image,
    read_table,
)


def _is_remark(row: Row, name: str) -> bool:
    """Whether a row that names no file is a note or a total, rather than a file that has gone."""
    is_total = any(words(cell)[-1:] in (["total"], ["totals"], ["sum"]) for cell in row.cells)
    return not names_image(name) and (is_total or sum(map(bool, row.cells)) == 1)


def _locate(
    path: Path, table: Table, columns: Columns, files: Finder
) -> tuple[list[tuple[Row, Path]], list[Skipped]]:
    """Return the rows that name a file, each with that file, and those that should but do not."""
    column, width = columns.path, table.width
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
        if found and len(row.cells) > width and columns.label == width - 1:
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
    table, files = read_table(path), Finder(path.parent)
    columns = Columns(path, table, files)
    located, skipped = _locate(path, table, columns, files)
    readers: list[Callable[[Row], str]] = [columns.label_of]
    if levels == 2 and (group := columns.group) is not None:
        readers.insert(0, lambda row: row.cell(group))
    spelt = [(read, spellings(path, (read(row) for row, _ in located))) for read in readers]

    samples, paths, group_of = [], [], {}
    first_seen: dict[str, tuple[int, str, set[str]]] = {}
    for row, file in located:
        shown = Path(os.path.normpath(file))
        name = (
            shown.relative_to(path.parent) if path.parent in shown.parents else shown
        ).as_posix()
        parts = [names[read(row)] for read, names in spelt]
        if not all(parts):
            skipped.append(Skipped(name, f"line {row.line}: no label"))
            continue
        label, split = "/".join(parts), columns.split_of(row)
        line, first_label, splits = first_seen.setdefault(name, (row.line, label, set()))
        if label != first_label:
            raise UserError(
                f"{path}, line {row.line} labels {name} {label!r}, but line {line} labels it "
                f"{first_label!r}. Keep one of them."
            )
        if len(parts) == 2:
            group_of[label] = parts[0]
        elif levels == 2 and "/" in label.strip("/"):
            group_of[label] = label.partition("/")[0]
        if split not in splits:
            splits.add(split)
            samples.append(Sample(name, label, split, file_stamp(file)))
            paths.append(file)

    if not samples:
        example = f" ({skipped[0].path}, {skipped[0].reason})" if skipped else ""
        hint = "Fill in the labels." if located else f"Paths are relative to {path.parent}."
        raise UserError(f"{path} gives no labelled image{example}. {hint}")
    return Listing(samples, paths.__getitem__, skipped=skipped, groups=group_of)
