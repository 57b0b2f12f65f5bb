"""Text files that pair one name with another, as people type them and as tools export them."""

import csv
import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.listing import class_name, words
from rootleaf.input_pipeline.manifest_table import Row, read_text, split_rows

_DELIMITERS = "\t,;| "
_SEARCH_ROWS = 100


def text_of(path: PathLike) -> str:
    """Return a file's text, without its comment lines."""
    try:
        text = read_text(Path(path).expanduser())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text.rstrip("\0"):
        raise UserError(f"{path} is not a text file. Save a spreadsheet as CSV.")
    return re.sub(r"(?m)^#(?: [^\r\n]*)?(?=\r|$)", "", class_name(text.rstrip("\0")))


def _header_columns(row: Row, titles: Mapping[str, str]) -> dict[str, int]:
    """Return the column of each role that `row` names. A role's first pattern is its best."""
    names = ["".join(words(re.sub(r"\(.*\)|\[.*\]", "", cell))) for cell in row.cells]
    columns: dict[str, int] = {}
    for role, patterns in titles.items():
        for pattern, (i, name) in itertools.product(patterns.split(), enumerate(names)):
            if i not in columns.values() and re.fullmatch(pattern, name):
                columns.setdefault(role, i)
    return columns


def read_columns(path: PathLike, titles: Mapping[str, str]) -> list[Row]:
    """Return the rows of a table, each with one cell for each role in `titles`, in that order.

    `titles` has patterns for each role's header. The first two roles are needed, and with no
    header they are the only two columns.
    """
    text, needed = text_of(path), list(titles)[:2]
    candidates = []
    for delimiter in _DELIMITERS:
        try:
            top = list(itertools.islice(split_rows(text, delimiter), _SEARCH_ROWS))
        except csv.Error:
            continue
        found = ((row, _header_columns(row, titles)) for row in top)
        header = next((pair for pair in found if all(role in pair[1] for role in needed)), None)
        wide = sum(len(row.cells) > 1 for row in top)
        if header or 2 * wide >= max(len(top), 1):
            candidates.append((delimiter, header))
    if not candidates:
        raise UserError(f"{path} has no two columns. Its first line should be: {','.join(needed)}")
    delimiter, header = max(candidates, key=lambda candidate: candidate[1] is not None)
    try:
        rows = list(split_rows(text, delimiter))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV ({error}). Is a quote left open?") from error

    if header:
        first, columns = header
        rows = [row for row in rows if row.line > first.line and row.cells != first.cells]
        width = len(first.cells)
    else:
        columns, width = {role: i for i, role in enumerate(needed)}, 2
        rows = list(itertools.dropwhile(lambda row: len(row.cells) < 2, rows))  # a title
    for row in rows:
        if any(re.search(f"[\r\n].*[{delimiter}]", row.cell(columns[role])) for role in needed):
            raise UserError(f"{path}, line {row.line}: a cell runs on. Is a quote left open?")
        if len(row.cells) > width and max(columns[role] for role in needed) == width - 1:
            raise UserError(
                f"{path}, line {row.line} has {len(row.cells)} cells where {width} are expected. "
                f"Name the columns in a first line ({','.join(needed)}), and put a name that "
                "holds the delimiter in double quotes."
            )
    if not rows:
        raise UserError(f"{path} has a header and nothing else.")
    return [
        Row(row.line, [row.cell(columns[role]) if role in columns else "" for role in titles])
        for row in rows
    ]
