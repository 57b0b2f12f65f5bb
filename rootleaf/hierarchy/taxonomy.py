"""From files of is-a pairs, classes and names to a table of groups."""

import collections
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike, write_rows
from rootleaf.hierarchy.tree import TOP, Tree
from rootleaf.input_pipeline.groups import ANCESTOR_SEPARATOR, CLASS_TITLES
from rootleaf.input_pipeline.listing import class_name, words
from rootleaf.input_pipeline.manifest_table import split_rows
from rootleaf.input_pipeline.pairs import read_columns, text_of

HEADER = ("class", "group", "name", "ancestors")

_EDGE_TITLES = {
    "parent": "(parent|hypernym|broader)(id|name|class|category)? isa",
    "child": f"(child|hyponym|narrower)(id|name|class|category)? {CLASS_TITLES}",
}
_WORDNET_ID = re.compile(r"n\d{8}\b")


def _read_classes(path: PathLike, nodes: Collection[str]) -> list[str]:
    """Read a folder's sub-folders, or a list. A line may go on after its class, or be quoted."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        names = (class_name(entry.name) for entry in folder.iterdir() if entry.is_dir())
        return sorted(name for name in names if not name.startswith("."))
    by_case = {node.casefold(): node for node in nodes}

    def readings(line: str) -> Iterator[str]:
        yield line
        yield from _WORDNET_ID.findall(line)[:1]
        for delimiter in "\t,;":
            yield from (cell for row in split_rows(line, delimiter) for cell in row.cells)

    def known(line: str) -> str | None:
        found = (name for name in readings(line) if name in nodes or name.casefold() in by_case)
        return next(found, None)

    lines = [line.strip(" \t,;\ufeff\u200b\x1a\xa0") for line in text_of(path).splitlines()]
    lines = [line for line in lines if line]
    header = "|".join(CLASS_TITLES.split())
    for i, line in enumerate(lines[:10]):
        if known(line):
            break
        if any(re.fullmatch(header, "".join(words(cell))) for cell in re.split("[\t,;]", line)):
            lines = lines[i + 1 :]
            break
    found = (known(line) or [*_WORDNET_ID.findall(line), line.strip('"')][0] for line in lines)
    return list(dict.fromkeys(found))


def read_names(path: PathLike) -> dict[str, str]:
    """Read lines such as "n02403740 heifer, young cow", keeping the first name of each."""
    found = re.findall(r'(?m)^ *"?([^\s,;"]+)"?[ \t,;]+"?([^,"\r\n]*[^,"\s])', text_of(path))
    return dict(found)


def read_tree(is_a: PathLike, classes: PathLike, deepest_parent: bool = False) -> Tree:
    edges = [(row.cells[0], row.cells[1]) for row in read_columns(is_a, _EDGE_TITLES)]
    edges = [edge for edge in edges if all(edge)]  # a root is often listed with no parent
    parents, children = ({edge[side] for edge in edges} for side in (0, 1))
    nodes = parents | children
    names = _read_classes(classes, nodes)
    if not nodes.intersection(names):
        # Case is forgiven below, but only beside some class that matches as it stands.
        raise UserError(
            f"None of the classes in {classes} ({some(names, 3) or 'it is empty'}) is in {is_a}, "
            f"which has {some(sorted(nodes), 3)}. They must use the same IDs."
        )
    if len((parents - children).intersection(names)) > len(
        (children - parents).intersection(names)
    ):
        raise UserError(
            f"Most of the classes are at the top of the tree in {is_a}, so its pairs seem to be "
            "child first. Swap them, or add the first line: child,parent"
        )
    by_case = {node.casefold(): node for node in nodes}
    respelt = {
        by_case[n.casefold()]: n for n in names if n not in nodes and n.casefold() in by_case
    }
    edges = [(respelt.get(parent, parent), respelt.get(child, child)) for parent, child in edges]
    tree = Tree(edges, names, deepest_parent)
    if tree.without_edges:
        console.warn(
            f"{is_a} has no pair for {some(tree.without_edges)}. "
            "Each joins a group at the top of the tree."
        )
    return tree


def group_rows(tree: Tree, largest: int, names: dict[str, str]) -> list[tuple[str, ...]]:
    """Return the rows under HEADER. A group is named after the lowest node above all of it."""
    groups = tree.groups(largest)
    nodes = map(tree.common_ancestor, groups)
    titles = ["mixed" if node == TOP else names.get(node, node) for node in nodes]
    repeats, taken, rows = collections.Counter(map(str.casefold, titles)), set(), []
    last: collections.Counter[str] = collections.Counter()
    for title, members in zip(titles, groups, strict=True):
        key, name = title.casefold(), title
        while name.casefold() in taken or repeats[name.casefold()] > (name == title):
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
