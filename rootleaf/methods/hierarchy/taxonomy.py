"""The class,group table that `rootleaf taxonomy` writes."""

import collections
import io
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.files import write_rows
from rootleaf.input_pipeline.groups import ANCESTOR_SEPARATOR
from rootleaf.methods.hierarchy.tree import TOP, Tree

HEADER = ("class", "group", "name", "ancestors")


def group_rows(tree: Tree, largest: int, names: dict[str, str]) -> list[tuple[str, ...]]:
    """Return the rows under HEADER. A group is named after the lowest node above all of it."""
    groups = tree.groups(largest)
    nodes = map(tree.common_ancestor, groups)
    titles = ["mixed" if node == TOP else names.get(node, node) for node in nodes]
    repeats = collections.Counter(map(str.casefold, titles))
    taken, rows = set(repeats), []
    last: collections.Counter[str] = collections.Counter()
    for title, members in zip(titles, groups, strict=True):
        key, name = title.casefold(), title
        if repeats[key] > 1:  # number it, passing over any name that another group has
            while name.casefold() in taken:
                last[key] += 1
                name = f"{title} {last[key]}"
            taken.add(name.casefold())
        rows += [
            (member, name, names.get(member, ""), ANCESTOR_SEPARATOR.join(tree.ancestors(member)))
            for member in members
        ]
    return sorted(rows, key=lambda row: (row[1], row[0]))


def check_unedited(output: Path, rows: list[tuple[str, ...]]) -> None:
    """People edit these tables by hand, so one that differs is not ours to replace."""
    if not output.exists() or not output.stat().st_size:
        return
    ours = io.StringIO()
    write_rows(ours, HEADER, rows)
    if output.read_bytes() != ours.getvalue().encode(errors="backslashreplace"):
        raise UserError(
            f"{output} holds something else, perhaps your edits. Delete it, or give another name."
        )
