"""Which group each class is in, from the data itself or from a class,group file."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rootleaf.errors import UserError, some, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.tables.labels import loosely, spellings
from rootleaf.input_pipeline.tables.table import read_pairs

ANCESTOR_SEPARATOR = " > "


@dataclasses.dataclass(frozen=True)
class Taxonomy:
    """Each list has an entry for each class, in label order."""

    group_names: list[str]
    ancestors: list[str]  # from the top of the tree down, joined by ANCESTOR_SEPARATOR

    @functools.cached_property
    def groups(self) -> list[str]:
        return sorted(set(self.group_names))

    @functools.cached_property
    def group_of(self) -> np.ndarray:
        numbers = {name: i for i, name in enumerate(self.groups)}
        return np.array([numbers[name] for name in self.group_names], np.int32)

    @functools.cached_property
    def members(self) -> list[np.ndarray]:
        """Each group's labels, rising. A leaf's outputs are in this order."""
        order = np.argsort(self.group_of, kind="stable").astype(np.int32)
        return np.split(order, np.cumsum(np.bincount(self.group_of))[:-1])

    @functools.cached_property
    def groups_with_leaves(self) -> list[int]:
        """A group of one class needs no network."""
        return [group for group, labels in enumerate(self.members) if len(labels) > 1]

    @functools.cached_property
    def place_in_group(self) -> np.ndarray:
        places = np.empty_like(self.group_of)
        for labels in self.members:
            places[labels] = np.arange(len(labels))
        return places

    def mistake_distance(
        self, classes: Sequence[str], labels: np.ndarray, predicted: np.ndarray
    ) -> float | None:
        """Return the mean number of edges in the tree from a wrong answer to the right one."""

        def lineage(label: int) -> list[str]:
            above = self.ancestors[label] or self.group_names[label]
            return [*above.split(ANCESTOR_SEPARATOR), classes[label]]

        def edges(a: int, b: int) -> int:
            paths = [set(itertools.accumulate((node,) for node in lineage(i))) for i in (a, b)]
            return len(paths[0] ^ paths[1])

        wrong = labels != predicted
        pairs = zip(labels[wrong].tolist(), predicted[wrong].tolist(), strict=True)
        return float(np.mean([edges(*pair) for pair in pairs])) if wrong.any() else None


class _Entry(NamedTuple):
    line: int
    names: list[str]  # the row's cells that may name a class, the likeliest first
    group: str
    ancestors: str


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A class,group file."""

    path: PathLike
    entries: list[_Entry]

    @classmethod
    def recorded(cls, classes: Sequence[str], taxonomy: Taxonomy) -> "Grouping":
        rows = zip(classes, taxonomy.group_names, taxonomy.ancestors, strict=True)
        return cls("run.json", [_Entry(0, [name], *rest) for name, *rest in rows])

    @property
    def names_are_nested(self) -> bool:
        return all("/" in entry.names[0] for entry in self.entries)

    def _matches(self, classes: Sequence[str], column: int) -> dict[str, list[_Entry]]:
        exact, alike = collections.defaultdict(list), collections.defaultdict(list)
        taken = set(classes)  # the row of the class "a" does not serve the class "A"
        for entry in self.entries:
            exact[entry.names[column]].append(entry)
            if entry.names[column] not in taken:
                alike[loosely(entry.names[column])].append(entry)
        found = {}
        for name in classes:
            forms = name, name.rpartition("/")[2]
            options = (rows for form in forms for rows in (exact[form], alike[loosely(form)]))
            if rows := next(filter(None, options), None):
                found[name] = rows
        return found

    def taxonomy(self, classes: Sequence[str]) -> Taxonomy:
        """The classes are in whichever column has most of them: IDs, say, or names."""
        columns = range(len(self.entries[0].names))
        found = max((self._matches(classes, column) for column in columns), key=len)
        if missing := [name for name in classes if name not in found]:
            listed = [entry.names[0] for entry in self.entries]
            hint = suggestion(missing[0], listed).replace("Did you mean", "Is it")
            if not found:
                hint = f" It has {some(listed, 3)}. For GROUP/CLASS folders, add --config.levels=2."
            raise UserError(
                f"{self.path} gives no group for {some(missing)}. "
                f"It needs a class,group row for each class of the data.{hint}"
            )
        for name, (first, *others) in found.items():
            if other := next((entry for entry in others if entry.group != first.group), None):
                raise UserError(
                    f"{self.path}, line {other.line} puts {name} in {other.group!r}, but line "
                    f"{first.line} puts it in {first.group!r}. Keep one of them."
                )
        entries = [rows[0] for rows in found.values()]
        return Taxonomy([e.group for e in entries], [e.ancestors for e in entries])


def read_groups(path: PathLike) -> Grouping:
    table, name, group = read_pairs(path, ["class"], ["group", "rank"])
    ancestors = table.named("ancestors")[:1]
    others = [
        i for i, title in enumerate(table.titles) if title and i not in (name, group, *ancestors)
    ]
    columns = [table.names(name), *map(table.column, others)]
    groups = table.names(group)
    above = table.column(ancestors[0]) if ancestors else [""] * len(groups)
    spelt = spellings(table.path, groups)
    entries = [
        _Entry(row.line, names, spelt[group], lineage)
        for row, group, lineage, *names in zip(table.rows, groups, above, *columns, strict=True)
        if names[0] and spelt[group]
    ]
    if not entries:
        raise UserError(f"{path} has no row with both a class and a group.")
    return Grouping(path, entries)


def taxonomy_of(
    classes: Sequence[str], grouping: Grouping | None, own: Mapping[str, str], is_needed: bool
) -> Taxonomy | None:
    """Group `classes` by the file if there is one, and else by the data's `own` groups."""
    taxonomy = None
    if grouping:
        taxonomy = grouping.taxonomy(classes)
    elif all(name in own for name in classes):
        taxonomy = Taxonomy([own[name] for name in classes], [""] * len(classes))
    if not is_needed:
        return taxonomy if taxonomy and len(taxonomy.groups) > 1 else None
    if taxonomy is None:
        raise UserError(
            "A hierarchy needs groups, and this data gives none. Use GROUP/CLASS folders, a "
            "manifest with a group column or CIFAR-100, or give --config.groups=FILE.csv with "
            "class,group rows, such as `rootleaf taxonomy` writes."
        )
    if len(taxonomy.groups) == 1:
        raise UserError(
            f"Every class is in the group {taxonomy.groups[0]!r}, but a hierarchy needs two groups "
            "or more. Make smaller groups, or use a flat recipe."
        )
    return taxonomy
