"""The one table reader, for manifests, groups files, is-a files and lists of classes."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.names import class_name, names_image, words
from rootleaf.input_pipeline.tables.formats import TOP_ROWS, Row, Sheet, read_sheets

HeaderTest = Callable[[list[str]], bool]

_CLASS = "(class(es)?|labels?|species|(wn|synset)(id)?s?)_?(label|name|id|idx|index)?s?"
_NODE = "(id|name|class|label|category)?"
# The usual titles of each role, the likeliest first. Words are run together, or joined by _.
_TITLES = {
    "path": "(rel(ative)?|full)?(image|img|photo|picture|file|isic)?"
    "(file)?(path|f?name|id)?(s|code)?",
    "label": f"(image|img|true|gt|fine|.*_)?({_CLASS}|(category|breed)_?{_NODE}) "
    f"(target|choice|diagnosis|dx|groundtruth|categories){_NODE}s?",
    "split": "(data)?(split|subset|partition)(name|type)? set(name|type)? usage traintest(split)?",
    "subject": "(patient|lesion|subject|participant)(id|uid|no|nr|num|number|code|name)? "
    "(person|individual|animal|case|study|specimen|slide|video)(id|uid|no|nr|num|number)",
    "group": f"(groups?|superclass|coarse|parent){_NODE}",
    "rank": "genus|family|department|category",  # a group, where there is a class beside it
    "class": f"(fine)?{_CLASS} (fine)?category{_NODE} child|leaf name|id",
    "parent": f"(parent|hypernym|broader){_NODE} isa",
    "child": f"(child|hyponym|narrower){_NODE}",
    "ancestors": "ancestors",
}
# What other encodings look like when read as Windows-1252, and Western names do not.
_GARBLED = re.compile(
    r"[^\0-\x7f]{3}|^[^A-Za-z]*[^\0-\x7f]{2}[^A-Za-z]*$|[a-z][À-ÞŠŒŽŸ]|[ÂÃ][^\0-\x7f]"
    r"|[^\0-\x7fÀ-ÿŠšŒœŽžŸ\xa0\xad\u2013\u2014\u2018\u2019“”«»…°µ€®™]"
)


def columns_named(titles: list[str], *roles: str) -> list[int]:
    """Return the columns whose titles suggest one of `roles`, the likeliest first."""
    parts = [words(re.sub(r"\(.*\)|\[.*\]", "", title[:200])) for title in titles]
    found = (
        i
        for role in roles
        for pattern in _TITLES[role].split()
        for i, own in enumerate(parts)
        if own and any(re.fullmatch(pattern, gap.join(own)) for gap in ("", "_"))
    )
    return list(dict.fromkeys(found))


@dataclasses.dataclass(eq=False)
class Table:
    path: Path
    titles: list[str]  # empty if there is no header
    rows: list[Row]
    width: int
    sheet: Sheet

    def named(self, *roles: str) -> list[int]:
        return columns_named(self.titles, *roles)

    def title(self, column: int) -> str:
        return (self.titles and self.titles[column]) or f"column {column + 1}"

    def column(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    def mistake(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.rows[row].line}{problem}")

    def names(self, column: int, rows: Sequence[int] | None = None) -> list[str]:
        """Return a column of names, once sure that none is cut short, run on or garbled."""
        names = self.column(column)
        rows = range(len(names)) if rows is None else rows
        for row in rows:
            if column == self.width - 1 and (count := len(self.rows[row].cells)) > self.width:
                raise self.mistake(
                    row,
                    f" has {count} cells where {self.width} are expected. Name every column in a "
                    "first line, and put a name that holds the delimiter in double quotes.",
                )
            if "\n" in names[row] and re.search(r"\n.*[,;\t|]|\n.* .*\n", names[row]):
                raise self.mistake(row, ": a cell runs on. Is a quote left open?")
        return [self.checked(names[row]) for row in rows]

    def checked(self, name: str) -> str:
        if self.sheet.is_windows_1252 and _GARBLED.search(name):
            raise UserError(f"{self.path} has the garbled name {name!r}. Save it as UTF-8.")
        return class_name(name)


def _find_header(top: list[Row], is_header: HeaderTest) -> Row | None:
    """A header passes the caller's test, or else stands just above the first image."""
    above = list(itertools.takewhile(lambda row: not any(map(names_image, row.cells)), top))
    if header := next((row for row in above if is_header(row.cells)), None):
        return header
    if 0 < len(above) < len(top) and len(above[-1].cells) >= len(top[len(above)].cells):
        return above[-1]
    return None


def _table(path: Path, sheet: Sheet, rows: list[Row], is_header: HeaderTest) -> Table:
    if sheet.titles:
        return Table(path, sheet.titles, rows, len(sheet.titles), sheet)
    if header := _find_header(rows[:TOP_ROWS], is_header):
        rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
        titles = header.cells
        if all(len(c) == len(titles) + 1 and c[0].isdecimal() for _, c in rows[:TOP_ROWS]):
            titles = ["", *titles]  # R's write.table gives its row numbers no title
        return Table(path, titles, rows, len(titles), sheet)
    width = statistics.mode(len(row.cells) for row in reversed(rows[:TOP_ROWS]))
    return Table(path, [], rows, width, sheet)


def read_table(path: PathLike, is_header: HeaderTest, limit: int | None = None) -> Table:
    """Read up to `limit` rows."""
    path = Path(path).expanduser()
    try:
        sheets = [(sheet, list(itertools.islice(sheet.rows, limit))) for sheet in read_sheets(path)]
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each format's library has errors of its own for a damaged file
        cause = getattr(error, "strerror", None) or error
        hint = " Is a quote left open?" if "field limit" in str(error) else ""
        raise UserError(f"Cannot read {path} as a table: {cause}.{hint}") from error
    tables = [_table(path, sheet, rows, is_header) for sheet, rows in sheets if rows]
    if len(tables) > 1:  # leave out sheets of notes
        tables = [t for t in tables if t.titles or any(map(names_image, t.rows[0].cells))] or tables
    if len(tables) > 1:
        raise UserError(f"{path} has a table on {len(tables)} sheets. Save each as its own file.")
    if not tables or not tables[0].rows:
        problem = "has a header and nothing else" if tables else "is empty"
        raise UserError(f"{path} {problem}.")
    return tables[0]


def read_pairs(path: PathLike, first: list[str], second: list[str]) -> tuple[Table, int, int]:
    """Return a table that pairs names, and its columns of the `first` and the `second` roles."""

    def pairs(titles: list[str]) -> list[tuple[int, int]]:
        found = itertools.product(columns_named(titles, *second), columns_named(titles, *first))
        return [(a, b) for b, a in found if a != b]

    table = read_table(path, lambda cells: bool(pairs(cells)))
    if named := pairs(table.titles):
        return table, *named[0]
    if table.width != 2:
        raise UserError(f"{path} has no two columns. Head them {first[0]} and {second[0]}.")
    table.rows = list(itertools.dropwhile(lambda row: len(row.cells) < 2, table.rows))  # a title
    return table, 0, 1
