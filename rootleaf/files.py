"""Writing files whole, and where caches live."""

import contextlib
import csv
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import platformdirs

from rootleaf.errors import UserError

PathLike = str | os.PathLike[str]

# Spreadsheets run a cell that starts like this. Apostrophes already there are matched too, so
# that adding one more can always be undone.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_RUN_FILES = ("run.json", "split.csv", "eval.json", "score.json", "metrics.jsonl", "report.html")
_MARK_BYTES = 1000


def cache_folder(*parts: str) -> Path:
    """Return a folder in the cache, which holds copies of users' images and so is private."""
    root = Path(os.environ.get("ROOTLEAF_CACHE") or platformdirs.user_cache_dir("rootleaf"))
    folder = root.expanduser().absolute()
    try:
        for part in ("", *parts):
            folder /= part
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. "
            "Set ROOTLEAF_CACHE to a folder that you can write to."
        ) from error
    return folder


def check_output(path: PathLike, *suffixes: str, mark: bytes | None = None) -> Path:
    """Refuse an unusable --output before the work that fills it is done.

    `mark` is near the start of every output of this kind. A file without it is not replaced.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a file. Give the name of the file to write.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise UserError(f"The name {path} must end in {' or '.join(suffixes)}.")
    if path.name in _RUN_FILES and path.with_name("run.json").exists():
        raise UserError(f"{path} is part of a run. Give another name.")
    if mark and path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if mark not in file.read(_MARK_BYTES).replace(b"\r", b""):
                raise UserError(f"{path} exists, and this command did not write it. Name another.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make the folder {path.parent}: {error.strerror}.") from error
    return path


def flush(path: Path) -> None:
    """Wait for a file to reach the disk. Renamed sooner, a power cut could leave it empty."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    path = path.resolve()
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        flush(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def escape_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_rows(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV in which text stays text when a spreadsheet opens it."""
    writer = csv.writer(stream)
    writer.writerow(header)
    writer.writerows([escape_cell(c) if isinstance(c, str) else c for c in row] for row in rows)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        write_rows(stream, header, rows)
