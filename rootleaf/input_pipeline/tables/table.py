"""Finding the table in a CSV file."""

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
from rootleaf.input_pipeline.listing import words
from rootleaf.input_pipeline.sources.walking import IMAGE_SUFFIXES

_DELIMITERS = ",;\t| "
_HEADER_SEARCH_ROWS = 100
_LARGEST_BYTES = 2_000_000_000  # all of ImageNet-21K would take 0.6 GB

# Header names, as lower-case words with single spaces, or run together.
_HEADERS = {
    "path": r"(rel|relative|full)?(image|img|photo|picture|file)?(file)?(path|name|id)?(s|code)?"
    r"|fname",
    "label": r"(.* |image|img|true|gt|fine)?(label|class|category|target|species|breed|choice)"
    r"(label|name|id|idx|index)?(e?s)?|y|categories|diagnosis|dx|groundtruth",
    "split": r"(data)?(split|set|subset|partition)(name|type)?|usage|phase|stage|traintest(split)?",
    "group": r"(group|superclass|coarse|parent)(label|name|class|category)?",
}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    header: Row | None
    rows: list[Row]

    @property
    def width(self) -> int:
        return len((self.header or self.rows[0]).cells)

    def title(self, column: int) -> str:
        return self.header.cell(column) if self.header else f"column {column + 1}"


def names_image(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in IMAGE_SUFFIXES


def mentions_image(text: str) -> bool:
    return not IMAGE_SUFFIXES.isdisjoint(re.findall(r"\.\w+", text.lower()))


def read_text(path: Path) -> str:
    if (size := path.stat().st_size) > _LARGEST_BYTES:
        raise UserError(f"{path} has {size / 1e9:.1f} GB, but the limit for a table is 2.")
    # Spreadsheets save UTF-8, UTF-16 with a byte-order mark, or Windows-1252.
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    for raw in reader:
        cells = [unescape_cell(cell.strip().strip("\ufeff\u200b")) for cell in raw]
        while cells and cells[-1] in ("", "\x1a"):
            cells.pop()
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1


def named_columns(header: Row | None) -> dict[str, list[int]]:
    """Return the columns whose header suggests each role."""
    found: dict[str, list[int]] = {role: [] for role in _HEADERS}
    for i, cell in enumerate(header.cells if header else ()):
        parts = words(re.sub(r"\(.*\)|\[.*\]", "", cell))
        for name in "".join(parts), " ".join(parts):
            if roles := [
                r for r, pattern in _HEADERS.items() if name and re.fullmatch(pattern, name)
            ]:
                found[roles[0]].append(i)
                break
    return found


def _find_table(rows: list[Row]) -> tuple[Row | None, int] | None:
    """Return the header, if there is one, and the line on which the data starts."""
    first = next((r for r in rows if len(r.cells) > 1 and any(map(names_image, r.cells))), None)
    above = [row for row in rows if len(row.cells) > 1 and (not first or row.line < first.line)]
    for needed in all, any:
        for row in reversed(above) if first else above:
            columns = named_columns(row)
            if needed([columns["path"], columns["label"]]):
                return row, row.line + 1
    if first and above and len(above[-1].cells) == len(first.cells) > 2:
        # Unknown names, which still tell the columns apart.
        return above[-1], first.line
    return (None, first.line) if first else None


def read_table(path: Path) -> Table:
    text = read_text(path)
    found: list[tuple[tuple[int, int], str, tuple[Row | None, int]]] = []
    for delimiter in _DELIMITERS:
        try:
            top = list(itertools.islice(split_rows(text, delimiter), _HEADER_SEARCH_ROWS))
        except csv.Error:
            continue
        if (start := _find_table(top)) and not (delimiter == " " and found):
            named = sum(map(bool, named_columns(start[0]).values()))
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
            for row in split_rows(text, delimiter)
            if row.line >= first and not (header and row.cells == header.cells)
        ]
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Is a quote left open?") from error
    if not rows:
        raise UserError(f"{path} has a header but lists no images.")
    return Table(header, rows)
