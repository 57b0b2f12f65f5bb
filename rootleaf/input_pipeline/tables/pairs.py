"""Text files that pair one name with another, as people type them and as tools export them."""

import csv
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.listing import class_name, words
from rootleaf.input_pipeline.tables.table import Row, read_text, split_rows

DELIMITERS = "\t,;| "
_SEARCH_ROWS = 100


class Pairs(NamedTuple):
    titles: list[str]  # the header's, as lower-case letters; empty if there is none
    columns: dict[str, int]  # of each role that was found
    rows: list[Row]


def text_of(path: PathLike) -> str:
    """Return a file's text, without its comment lines."""
    try:
        text = read_text(Path(path).expanduser())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text.rstrip("\0"):
        raise UserError(f"{path} is not a text file. Save a spreadsheet as CSV.")
    return re.sub(r"(?m)^#(?: [^\r\n]*)?(?=\r|$)", "", class_name(text.rstrip("\0")))


def loosely(name: str) -> str:
    """Return what is left of a name that has been typed, or been through a spreadsheet."""
    name = " ".join(name.split()).casefold()
    number = re.fullmatch(r"0*([0-9]+)(\.0+)?", name)  # pandas writes 2.0 in a column with a gap
    return number[1] if number else name


def titles_of(row: Row) -> list[str]:
    return ["".join(words(re.sub(r"\(.*\)|\[.*\]", "", cell))) for cell in row.cells]


def header_columns(row: Row, patterns: Mapping[str, str]) -> dict[str, int]:
    """Return the column of each role that `row` names. A role's first pattern is its best."""
    columns: dict[str, int] = {}
    for role, choices in patterns.items():
        for pattern, (i, title) in itertools.product(choices.split(), enumerate(titles_of(row))):
            if i not in columns.values() and re.fullmatch(pattern, title):
                columns.setdefault(role, i)
    return columns


def read_pairs(path: PathLike, needed: tuple[str, str], patterns: Mapping[str, str]) -> Pairs:
    """Read a table whose header matches `patterns`, or which has just the two `needed` columns."""
    text, candidates = text_of(path), []
    for delimiter in DELIMITERS:
        try:
            top = list(itertools.islice(split_rows(text, delimiter), _SEARCH_ROWS))
        except csv.Error:
            continue
        found = ((row, header_columns(row, patterns)) for row in top)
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
        titles = titles_of(first)
    else:
        columns, titles = {role: i for i, role in enumerate(needed)}, []
        rows = list(itertools.dropwhile(lambda row: len(row.cells) < 2, rows))  # a title
    width = len(titles) or 2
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
    return Pairs(titles, columns, rows)
