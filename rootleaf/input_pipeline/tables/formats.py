"""The rows of a table's file, as text: CSV and its kin, Excel, JSON and Parquet."""

import codecs
import csv
import dataclasses
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rootleaf.errors import UserError
from rootleaf.files import unescape_cell

TOP_ROWS = 100  # the delimiter and the header are judged by these
_LARGEST_BYTES = 2_000_000_000  # all of ImageNet-21K would take 0.6 GB
_COMMENT = re.compile(r"(?m)^#(?: +[^ ,;\t|\n].*| *)$")
_QUOTED_HEADER = re.compile(r'(?:"[^"\n]*"[,;\t ]?)+\n.*"')
_QUOTED_OR_BARE_NA = re.compile(r'("[^"]*")|(?<![^,;\t \n])NA(?![^,;\t \n])')


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclasses.dataclass
class Sheet:
    rows: Iterable[Row]
    titles: list[str] = dataclasses.field(default_factory=list)  # if the format stores them
    is_windows_1252: bool = False
    image_columns: list[str] = dataclasses.field(default_factory=list)  # of embedded images
    class_names: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by title


def _check_size(path: Path, size: int) -> None:
    if size > _LARGEST_BYTES:
        raise UserError(f"{path} has {size / 1e9:.1f} GB, but the limit for a table is 2.")


def read_text(path: Path) -> tuple[str, bool]:
    """Return the text without its comment lines, and whether it was read as Windows-1252."""
    try:
        _check_size(path, path.stat().st_size)
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text, is_windows_1252 = content.decode("utf-16" if is_utf16 else "utf-8-sig"), False
    except UnicodeDecodeError:
        text, is_windows_1252 = content.decode("cp1252", "replace"), True
    text = re.sub(r"\r\n?", "\n", text.rstrip("\0\x1a"))
    if "\0" in text[:16]:  # a binary file, or UTF-16 with no byte-order mark
        raise UserError(f"{path} is not a table that we can read. Save it as CSV in UTF-8.")
    return _COMMENT.sub("", text), is_windows_1252


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _text(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _rows(records: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    for line, record in records:
        cells = [unescape_cell(cell.strip().strip("\0\ufeff\u200b")) for cell in record]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def _split(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        yield line, cells
        line = reader.line_num + 1


def _delimited(path: Path) -> Sheet:
    text, is_windows_1252 = read_text(path)
    if _QUOTED_HEADER.match(text):  # R quotes every name, so a bare NA is a missing value
        text = _QUOTED_OR_BARE_NA.sub(lambda match: match[1] or '""', text)

    def share_split_by(delimiter: str) -> float:
        top = itertools.islice(_split(text[: csv.field_size_limit()], delimiter), TOP_ROWS)
        are_split = [len(cells) > 1 for _, cells in top if "".join(cells).strip()]
        return sum(are_split) / max(len(are_split), 1)

    # Names hold spaces most often and commas next, so those come last.
    delimiter = max("\t;|,", key=share_split_by)
    if share_split_by(delimiter) < 1 / 3:
        delimiter = " " if share_split_by(" ") >= 1 / 2 else "\t"
    return Sheet(_rows(_split(text, delimiter)), is_windows_1252=is_windows_1252)


def _json(path: Path) -> Sheet:
    text = read_text(path)[0]
    if text.lstrip().startswith("["):
        records = list(enumerate(json.loads(text), 1))
    else:
        records = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                if line.strip():
                    records.append((number, json.loads(line)))
            except json.JSONDecodeError as error:
                raise UserError(f"Cannot read {path}, line {number}: {error.msg}.") from error
    titles = list({title: None for _, record in records for title in record})
    return Sheet(_rows((n, [_text(r.get(title)) for title in titles]) for n, r in records), titles)


def _workbook(path: Path) -> list[Sheet]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    sheets = []
    # openpyxl warns of the styles and validation rules that it does not read.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly
            records = (map(_text, values) for values in sheet.values)
            sheets.append(Sheet(list(_rows(enumerate(records, 1)))))
    return sheets


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        images = [field.name for field in schema if "binary" in str(field.type)]
        columns = file.read([name for name in schema.names if name not in images]).to_pydict()
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = info.get("features", {}).items()
    names = {title: f["names"] for title, f in features if isinstance(f, dict) and "names" in f}
    for title in names.keys() & columns.keys():
        columns[title] = list(map(dict(enumerate(names[title])).get, columns[title]))
    columns |= dict.fromkeys(images, range(count))  # a row's number stands for its image
    records = (map(_text, values) for values in zip(*columns.values(), strict=True))
    return Sheet(_rows(enumerate(records, 1)), list(columns), False, images, names)


def read_sheets(path: Path) -> list[Sheet]:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(path)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [_json(path)]
    return [_parquet(path) if suffix == ".parquet" else _delimited(path)]
