"""Labels as people type them and as tools export them."""

import collections
import re
import statistics
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from rootleaf import console
from rootleaf.errors import some
from rootleaf.input_pipeline.listing import class_name

_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!)")


def _tidy(cell: str) -> str:
    text = class_name(" ".join(cell.replace("\0", "").split()))
    return "" if _SPREADSHEET_ERROR.fullmatch(text) else text


def _identity(label: str) -> str:
    """Case matters only in a single letter, where it may be the very thing to learn."""
    plain = (
        label if len(label) == 1 and not label.isdecimal() else unicodedata.normalize("NFKC", label)
    )
    return plain.casefold() if len(plain) > 1 else plain


def spellings(path: Path, cells: Iterable[str]) -> dict[str, str]:
    """Map each cell to its class name: the commonest way of writing it, or "" for no label."""
    counts = collections.Counter(cells)
    tidied = {cell: _tidy(cell) for cell in counts}
    if all(re.fullmatch(r"(-?\d+(\.0+)?)?", label) for label in tidied.values()):
        # pandas writes whole numbers as 1.0 once their column has a gap.
        tidied = {cell: label.partition(".")[0] for cell, label in tidied.items()}

    ways: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cell, label in tidied.items():
        ways[_identity(label)][label] += counts[cell]
    names = {key: max(sorted(found), key=found.__getitem__) for key, found in ways.items()}

    if merged := [" = ".join(sorted(found)) for found in ways.values() if len(found) > 1]:
        console.warn(f"In {path}, these spellings are taken as one class: {some(merged)}")
    totals = {names[key]: found.total() for key, found in ways.items() if key}
    lone = [repr(name) for name, total in totals.items() if total == 1]
    if lone and statistics.median(totals.values()) >= 5:
        console.warn(f"In {path}, these labels are used once, and may be slips: {some(lone)}")
    if gaps := [repr(name) for name in totals if name.casefold() in ("nan", "null", "n/a")]:
        console.warn(f"In {path}, {some(gaps)} is taken as a class. An empty cell means no label.")
    return {cell: names[_identity(label)] for cell, label in tidied.items()}
