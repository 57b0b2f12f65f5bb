"""Reading a tree from files of is-a pairs, classes and names."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike
from rootleaf.input_pipeline.groups import CLASS_TITLES
from rootleaf.input_pipeline.listing import class_name
from rootleaf.input_pipeline.tables.pairs import (
    DELIMITERS,
    header_columns,
    loosely,
    read_pairs,
    text_of,
)
from rootleaf.input_pipeline.tables.table import Row, split_rows
from rootleaf.methods.hierarchy.tree import Tree

_EDGE_TITLES = {
    "parent": "(parent|hypernym|broader)(id|name|class|category)? isa",
    "child": f"(child|hyponym|narrower)(id|name|class|category)? {CLASS_TITLES}",
}
_WORDNET_LINE = re.compile(r"(?m)^\W*(n\d{8})\b")
_HEADER_ROWS = 10


def _read_edges(path: PathLike) -> list[tuple[str, str]]:
    titles, columns, rows = read_pairs(path, ("parent", "child"), _EDGE_TITLES)
    parents = {loosely(row.cell(columns["parent"])) for row in rows} - {""}

    def fitness(column: int) -> tuple[int, bool]:
        """Beside `parent_id`, the child is `id` and not `name`: the parents turn up in it."""
        cells = {loosely(row.cell(column)) for row in rows}
        return len(parents & cells), column == columns["child"]

    others = [i for i, title in enumerate(titles) if title and i != columns["parent"]]
    child = max(others, key=fitness, default=columns["child"])
    edges = [(row.cell(columns["parent"]), row.cell(child)) for row in rows]
    nodes = {loosely(name) for edge in edges if all(edge) for name in edge}
    for row in rows:  # a root is often listed with no parent, but that is only one name
        first = row.cells[0]
        if len(row.cells) == 1 and loosely(first) not in nodes and set(first) & set(DELIMITERS):
            raise UserError(
                f"{path}, line {row.line} has {first!r} in one cell. "
                "Separate a parent from its child as the other lines do."
            )
    return [edge for edge in edges if all(edge)]


def _readings(text: str) -> list[tuple[bool, list[str]]]:
    """Return the lists that `text` might be, and for each whether a header names it."""
    tables = [list(split_rows(text, "\0"))]  # each line whole
    for delimiter in DELIMITERS:
        with contextlib.suppress(csv.Error):
            tables.append(list(split_rows(text, delimiter)))
    lists = []
    for rows in filter(None, tables):
        found = ((i, header_columns(row, {"": CLASS_TITLES})) for i, row in enumerate(rows))
        start, named = next((pair for pair in found if pair[1] or pair[0] > _HEADER_ROWS), (0, {}))
        body: list[Row] = rows[start + 1 :] if named else rows
        if len(body) == 1 and not named:
            lists.append((False, body[0].cells))
        for column in range(min(max((len(row.cells) for row in body), default=0), 20)):
            lists.append((named.get("") == column, [row.cell(column) for row in body]))
    return [*lists, (False, _WORDNET_LINE.findall(text))]


def _read_classes(path: PathLike, nodes: Collection[str], parents: Collection[str]) -> list[str]:
    """Read a folder's sub-folders, a list, or the column of a table that holds the classes."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        names = (class_name(entry.name) for entry in folder.iterdir() if entry.is_dir())
        return sorted(name for name in names if not name.startswith("."))

    def fitness(reading: tuple[bool, list[str]]) -> tuple[bool, int, int, bool]:
        named, cells = reading
        known = {name for name in map(loosely, cells) if name in nodes}
        return named and bool(known), len(known), len(known.difference(parents)), named

    try:
        _, cells = max(_readings(text_of(path)), key=fitness)
    except csv.Error as error:
        raise UserError(f"{path} is not a list of classes ({error}).") from error
    return list({loosely(cell): cell for cell in reversed(cells) if cell}.values())[::-1]


def read_names(path: PathLike) -> dict[str, str]:
    """Read lines such as "n02403740 heifer, young cow", keeping the first name of each."""
    return dict(re.findall(r'(?m)^ *"?([^\s,;"]+)"?[ \t,;]+"?([^,"\r\n]*[^,"\s])', text_of(path)))


def read_tree(is_a: PathLike, classes: PathLike, deepest_parent: bool = False) -> Tree:
    written = _read_edges(is_a)
    edges = [(loosely(parent), loosely(child)) for parent, child in written]
    parents, children = ({edge[side] for edge in edges} for side in (0, 1))
    names = _read_classes(classes, parents | children, parents)
    wanted = set(map(loosely, names))
    if not wanted & (parents | children):
        raise UserError(
            f"None of the classes in {classes} ({some(names, 3) or 'it is empty'}) is in {is_a}, "
            f"which has {some(sorted(parents | children), 3) or 'no pairs'}. "
            "They must use the same IDs."
        )
    if len(wanted & (parents - children)) > len(wanted & (children - parents)):
        raise UserError(
            f"Most of the classes are at the top of the tree in {is_a}, so its pairs seem to be "
            "child first. Swap them, or add the first line: child,parent"
        )
    # One spelling for each node: the class list's, or else that which it has as a child.
    spelt = {loosely(name): name for name in itertools.chain(*zip(*written, strict=True), names)}
    tree = Tree([(spelt[parent], spelt[child]) for parent, child in edges], names, deepest_parent)
    if tree.without_edges:
        console.warn(
            f"{is_a} has no pair for {some(tree.without_edges)}. "
            "Each joins a group at the top of the tree."
        )
    if len(tops := sorted(set(tree.roots) - set(tree.without_edges))) > 1:
        console.say(f"The classes are in {len(tops):,} separate trees, under {some(tops)}.")
    return tree
