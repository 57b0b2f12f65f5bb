"""Finding the table in a CSV file, and what its columns mean."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

from rootleaf.errors import UserError
from rootleaf.files import unescape_cell
from rootleaf.input_pipeline.listing import split_named, words
from rootleaf.input_pipeline.walking import IMAGE_SUFFIXES

_DELIMITERS = ",;\t| "
_HEADER_SEARCH_ROWS = 100

# Header names without case, spaces or punctuation.
_HEADERS = {
    "path": r"(rel|relative|full)?(image|img|photo|picture|file)?(file)?(path|name|id)?s?|fname",
    "label": r"(image|img|true|gt|fine)?(label|class|category|target|species|breed|tag|type)"
    r"(label|name|id|idx|index)?(e?s)?|y|categories|diagnosis|groundtruth",
    "split": r"(data)?(split|set|subset|partition)(name|type)?|usage|phase|stage|traintest(split)?",
    "split_flag": r"(is|in)(val|valid|validation|train|training|test)(image|set)?",
    "group": r"(group|superclass|coarse|parent)(label|name)?",
}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    header: Row | None
    rows: list[Row]
    columns: dict[str, list[int]]  # the candidates for each role


def names_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


def mentions_image(text: str) -> bool:
    return not IMAGE_SUFFIXES.isdisjoint(re.findall(r"\.\w+", text.lower()))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for raw in reader:
        cells = [unescape_cell(cell.strip().strip("\ufeff\u200b")) for cell in raw]
        while cells and cells[-1] in ("", "\x1a"):
            cells.pop()
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1


def _named_columns(row: Row) -> dict[str, list[int]]:
    names = ["".join(words(re.sub(r"\(.*\)|\[.*\]", "", cell))) for cell in row.cells]
    return {
        role: [i for i, name in enumerate(names) if name and re.fullmatch(pattern, name)]
        for role, pattern in _HEADERS.items()
    }


def _is_index(values: list[str]) -> bool:
    return len(values) > 2 and all(v.isdecimal() for v in values) and len({*values}) == len(values)


def _find_table(rows: list[Row]) -> tuple[Row | None, Row] | None:
    """Return the header, if there is one, and the first row of data."""
    first = next((r for r in rows if len(r.cells) > 1 and any(map(names_image, r.cells))), None)
    above = [row for row in rows if len(row.cells) > 1 and (not first or row.line < first.line)]
    for needed in (all, any) if first else (all,):
        for row in reversed(above) if first else above:
            columns = _named_columns(row)
            if needed([columns["path"], columns["label"]]):
                below = [other for other in rows if other.line > row.line]
                return row, below[0] if below else Row(row.line + 1, [])
    return (None, first) if first else None


def _guess_columns(table: Table) -> None:
    """Fill the roles that the header does not name from what the cells hold."""
    width = len(table.header.cells) if table.header else len(table.rows[0].cells)
    full = [row for row in table.rows if len(row.cells) > 1] or table.rows
    values = [[row.cell(i) for row in full if row.cell(i)] for i in range(width)]
    columns = table.columns

    def free() -> list[int]:
        taken = {*itertools.chain(*columns.values())}
        return [i for i in range(width) if values[i] and i not in taken]

    columns["path"] += [i for i in free() if any(map(names_image, values[i]))]
    # "name" and "id" also head labels and row numbers.
    files = [i for i in columns["path"] if any(map(names_image, values[i]))]
    columns["path"] = files or columns["path"]
    # Headers such as "type" and "group" are used for splits too.
    others = [i for i in range(width) if values[i] and i not in columns["path"]]
    splits = [i for i in others if all(len(words(v)) == 1 and split_named(v) for v in {*values[i]})]
    if any(i not in splits and not _is_index(values[i]) for i in others):
        for role in ("label", "group", "split"):
            columns[role] = [i for i in columns[role] if i not in splits]
        columns["split"] = splits + columns["split"]
    if not columns["label"]:
        columns["label"] = [i for i in free() if not _is_index(values[i])]


def read_table(path: Path) -> Table:
    # Spreadsheets save UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    found: list[tuple[tuple[int, int], str, tuple[Row | None, Row]]] = []
    for delimiter in _DELIMITERS:
        try:
            top = list(itertools.islice(_rows(text, delimiter), _HEADER_SEARCH_ROWS))
        except csv.Error:
            continue
        if (start := _find_table(top)) and not (delimiter == " " and found):
            header, first = start
            named = sum(map(bool, _named_columns(header).values())) if header else 0
            found.append(((named, sum(len(row.cells) > 1 for row in top)), delimiter, start))
    if not found:
        raise UserError(
            f"{path} has no column of image files beside a column of labels. "
            "Its first line should be: path,label"
        )
    _, delimiter, (header, first) = max(found, key=lambda candidate: candidate[0])
    try:
        rows = [
            row
            for row in _rows(text, delimiter)
            if row.line >= first.line and not (header and row.cells == header.cells)
        ]
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Is a quote left open?") from error
    if not rows:
        raise UserError(f"{path} has a header but lists no images.")
    table = Table(header, rows, _named_columns(header or Row(0, [])))
    _guess_columns(table)
    return table
