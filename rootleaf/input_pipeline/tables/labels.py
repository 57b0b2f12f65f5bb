"""Labels as people type them and as tools export them."""

import collections
import re
import statistics
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from rootleaf import console
from rootleaf.errors import some

# How spreadsheets, pandas and databases write a missing value. NA alone may be a name.
MISSING = re.compile(r"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!)|NaN|nan|N/A|n/a|<NA>|NULL|\\N|")


def loosely(name: str) -> str:
    """Return what is left of a name that has been typed, or been through a spreadsheet."""
    name = " ".join(unicodedata.normalize("NFKC", name).split()).casefold()
    number = re.fullmatch(r"0*([0-9]+)(\.0+)?", name)  # pandas writes 2.0 in a column with a gap
    return number[1] if number else name


def _identity(label: str) -> str:
    """Case matters only in a single letter, where it may be the very thing to learn."""
    if len(label) == 1 and not label.isdecimal():
        return label
    return unicodedata.normalize("NFKC", label).casefold()


def spellings(path: Path, cells: Iterable[str]) -> dict[str, str]:
    """Map each cell to its class name: the commonest way of writing it, or "" for no label."""
    counts = collections.Counter(cells)
    tidied = {cell: "" if MISSING.fullmatch(cell) else " ".join(cell.split()) for cell in counts}
    numbers = set(tidied.values()) - {"", "NA"}
    if len(numbers) > 1 and all(re.fullmatch(r"-?\d+(\.0+)?", label) for label in numbers):
        tidied = {cell: name.partition(".")[0].removeprefix("NA") for cell, name in tidied.items()}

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
    return {cell: names[_identity(label)] for cell, label in tidied.items()}
