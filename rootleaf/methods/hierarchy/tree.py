"""Katole's HTree: one parent for each class, and the packing of the tree into groups."""

import bisect
import collections
import graphlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rootleaf.errors import UserError

DEEPEST_LEVEL = 200  # WordNet has 20
TOP = ""  # above every root, so that a forest is one tree


def _by_number(name: str) -> tuple[list[str | int], str]:
    """Order names by the numbers in them, so that 10 follows 9."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _first_fit(pieces: list[list[str]], room: int) -> list[list[str]]:
    """Pack `pieces`, largest first. Filling one bin at a time gives first-fit's result, sooner."""
    waiting: dict[int, list[list[str]]] = collections.defaultdict(list)
    for piece in sorted(pieces, key=min, reverse=True):
        waiting[len(piece)].append(piece)
    sizes, bins = sorted(waiting), []
    while sizes:
        members: list[str] = []
        while fitting := bisect.bisect(sizes, room - len(members)):
            size = sizes[fitting - 1]
            members += waiting[size].pop()
            if not waiting[size]:
                del sizes[fitting - 1]
        bins.append(members)
    return bins


class Tree:
    """The `classes` and their ancestors. `edges` are (parent, child) pairs.

    Of several parents the paper keeps the largest ID, which it takes to be the deepest.
    `deepest_parent` keeps the one that is.
    """

    def __init__(
        self, edges: Iterable[tuple[str, str]], classes: Sequence[str], deepest_parent: bool = False
    ) -> None:
        parents: dict[str, list[str]] = collections.defaultdict(list)
        for parent, child in edges:
            parents[child].append(parent)
        try:
            downwards = list(graphlib.TopologicalSorter(parents).static_order())
        except graphlib.CycleError as error:
            cycle = error.args[1]
            shown = cycle if len(cycle) <= 20 else [*cycle[:10], "...", *cycle[-10:]]
            raise UserError(
                f"The is-a pairs have a cycle: {' > '.join(shown)}. Remove one of its pairs."
            ) from error

        depth, chosen = {TOP: 0}, {}
        for node in downwards:
            options = parents.get(node, [TOP])
            if deepest_parent:
                deepest = max(depth[option] for option in options)
                options = [option for option in options if depth[option] == deepest]
            chosen[node] = max(options, key=_by_number) if len(options) > 1 else options[0]
            depth[node] = depth[chosen[node]] + 1

        self.classes = list(classes)
        self.without_edges = [name for name in classes if name not in chosen]
        self._parent: dict[str, str] = {}
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for node in classes:
            if depth.get(node, 1) > DEEPEST_LEVEL:
                raise UserError(
                    f"{node} is {depth[node]:,} levels deep, but the limit is {DEEPEST_LEVEL}."
                )
            while node != TOP and node not in self._parent:
                self._parent[node] = chosen.get(node, TOP)
                self._children[self._parent[node]].append(node)
                node = self._parent[node]
        self.roots = self._children[TOP]
        self._upwards = [*sorted(self._parent, key=lambda node: -depth.get(node, 1)), TOP]

    def ancestors(self, node: str) -> list[str]:
        """Return them from the top down."""
        above = []
        while (node := self._parent[node]) != TOP:
            above.append(node)
        return above[::-1]

    def groups(self, largest: int) -> list[list[str]]:
        """Pack each node's classes into bins. The smallest moves up, and the rest are groups."""
        classes, groups = set(self.classes), []
        leftover: dict[str, list[str]] = {}
        for node in self._upwards:
            pieces = [leftover.pop(child) for child in self._children.get(node, ())]
            bins = _first_fit(pieces + [[node]] * (node in classes), largest)
            smallest = min(reversed(range(len(bins))), key=lambda i: len(bins[i]))
            leftover[node] = bins.pop(smallest)
            groups += bins
        return sorted(map(sorted, [*groups, leftover[TOP]]))

    def common_ancestor(self, members: Sequence[str]) -> str:
        lineages = zip(*([*self.ancestors(name), name] for name in members), strict=False)
        shared = list(itertools.takewhile(lambda level: len(set(level)) == 1, lineages))
        return shared[-1][0] if shared else TOP

    def lines(self, levels: int, names: Mapping[str, str]) -> Iterator[str]:
        """Draw the paper's iteration number `levels`: that many below a root, with class counts."""
        counts = collections.Counter(self.classes)
        for node in self._upwards[:-1]:
            counts[self._parent[node]] += counts[node]

        def below(node: str, level: int) -> Iterator[str]:
            for child in sorted(self._children.get(node, ()), key=lambda c: (-counts[c], c)):
                name = f"{names[child]} [{child}]" if child in names else child
                count = f" ({counts[child]:,})" if child in self._children else ""
                yield "  " * level + name + count
                if level < levels:
                    yield from below(child, level + 1)

        return below(TOP, 0)
