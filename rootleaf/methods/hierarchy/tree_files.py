"""Reading a tree from files of is-a pairs, classes and names."""

import collections
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from rootleaf import console
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike
from rootleaf.input_pipeline.names import class_name
from rootleaf.input_pipeline.tables.formats import read_text
from rootleaf.input_pipeline.tables.labels import loosely
from rootleaf.input_pipeline.tables.table import columns_named, read_pairs, read_table
from rootleaf.methods.hierarchy.tree import Tree


def _read_edges(path: PathLike) -> list[tuple[str, str]]:
    table, parent, child = read_pairs(path, ["parent"], ["child", "class"])
    parents = set(map(loosely, table.column(parent))) - {""}
    # Beside `parent_id`, the child is `id` and not `name`: the parents turn up in it.
    others = [i for i, title in enumerate(table.titles) if title and i != parent]
    child = max([child, *others], key=lambda i: len(parents & set(map(loosely, table.column(i)))))
    edges = list(zip(table.names(parent), table.names(child), strict=True))
    nodes = {loosely(name) for edge in edges if all(edge) for name in edge}
    for row, (_, (first, *rest)) in enumerate(table.rows):
        # A root is often listed with no parent, but that is only one name.
        if not rest and loosely(first) not in nodes and re.search("[\t,;| ]", first):
            problem = f" has {first!r} in one cell. Separate the two names as the other lines do."
            raise table.mistake(row, problem)
    return [edge for edge in edges if all(edge)]


def _read_classes(path: PathLike, nodes: Collection[str], parents: Collection[str]) -> list[str]:
    """Read a folder's sub-folders, a list, or the column of a table that holds the classes."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        names = (class_name(entry.name) for entry in folder.iterdir() if entry.is_dir())
        return sorted(name for name in names if not name.startswith("."))

    def is_header(cells: list[str]) -> bool:  # a class may be called "leaf" or "species"
        return any(loosely(cells[i]) not in nodes for i in columns_named(cells, "class"))

    def fitness(cells: list[str]) -> tuple[int, int]:
        known = {name for name in map(loosely, cells) if name in nodes}
        return len(known), len(known.difference(parents))

    table = read_table(path, is_header)
    rows = [row.cells for row in table.rows]
    lists = [cells for cells in map(table.column, table.named("class")) if any(fitness(cells))]
    if not lists:
        lists = [[gap.join(cells) for cells in rows] for gap in (" ", ", ")]  # each line whole
        lists += [*map(table.column, range(min(table.width, 20))), rows[0]]
        lists.append([cells[0].partition(" ")[0] for cells in rows])  # "n01440764 tench, Tinca"
    return list(dict.fromkeys(table.checked(cell) for cell in max(lists, key=fitness) if cell))


def read_names(path: PathLike) -> dict[str, str]:
    """Read lines such as "n02403740 heifer, young cow", keeping the first name of each."""
    text = class_name(read_text(Path(path).expanduser())[0])
    return dict(re.findall(r'(?m)^ *"?([^\s,;"]+)"?[ \t,;]+"?([^,"\n]*[^,"\s])', text))


def _one_spelling(*lists: Iterable[str]) -> dict[str, str]:
    """Map each name to the way that the last of `lists` to have it spells it.

    Where the classes or the children have two spellings, as Turkey and turkey, those are two nodes.
    """
    ways: dict[str, list[set[str]]] = collections.defaultdict(lambda: [set() for _ in lists])
    for i, names in enumerate(lists):
        for name in set(names):
            ways[loosely(name)][i].add(name)
    spelt: dict[str, str] = {}
    for found in ways.values():
        are_distinct = any(len({" ".join(n.split()) for n in own}) > 1 for own in found[1:])
        best = min(next(own for own in reversed(found) if own))
        spelt |= {name: name if are_distinct else best for own in found for name in own}
    return spelt


def read_tree(is_a: PathLike, classes: PathLike, deepest_parent: bool = False) -> Tree:
    written = _read_edges(is_a)
    parents, children = ({loosely(edge[side]) for edge in written} for side in (0, 1))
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
    spelt = _one_spelling(*zip(*written, strict=True), names)
    edges = [(spelt[parent], spelt[child]) for parent, child in written]
    tree = Tree(edges, list(dict.fromkeys(spelt[name] for name in names)), deepest_parent)
    if tree.without_edges:
        console.warn(
            f"{is_a} has no pair for {some(tree.without_edges)}. "
            "Each joins a group at the top of the tree."
        )
    if len(tops := sorted(set(tree.roots) - set(tree.without_edges))) > 1:
        console.say(f"The classes are in {len(tops):,} separate trees, under {some(tops)}.")
    return tree
