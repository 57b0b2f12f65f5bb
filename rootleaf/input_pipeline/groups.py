"""Which group each class is in, from the data itself or from a class,group file."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rootleaf.errors import UserError, some, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.manifest_labels import spellings
from rootleaf.input_pipeline.pairs import read_columns

ANCESTOR_SEPARATOR = " > "

CLASS_TITLES = (
    "(fine)?class(es)? (wn|synset)(id)?s? (fine)?(class|label|category|species)(label|name|id)?s? "
    "child|leaf name|id"
)
_TITLES = {
    "class": CLASS_TITLES,
    "group": "groups? (group|superclass|coarse|parent)(label|name|class|category|id)? "
    "genus|family|department|category",
    "ancestors": "ancestors",
}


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
    group: str
    ancestors: str


def _loosely(name: str) -> str:
    """What is left of a name that has been typed, or been through a spreadsheet."""
    name = " ".join(name.split()).casefold()
    return name.lstrip("0") if name.isdecimal() else name


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A class,group file."""

    path: PathLike
    entries: dict[str, _Entry]

    @property
    def names_are_nested(self) -> bool:
        return all("/" in name for name in self.entries)

    def taxonomy(self, classes: Sequence[str]) -> Taxonomy:
        alike = collections.defaultdict(list)
        for name in self.entries:
            alike[_loosely(name)].append(self.entries[name])

        def find(name: str) -> _Entry | None:
            for form in name, name.rpartition("/")[2]:
                found = [self.entries[form]] if form in self.entries else alike[_loosely(form)]
                if len({entry.group for entry in found}) == 1:
                    return found[0]
            return None

        found = {name: entry for name in classes if (entry := find(name))}
        if missing := [name for name in classes if name not in found]:
            hint = suggestion(missing[0], self.entries).replace("Did you mean", "Is it")
            if not found:
                hint = " If the folders are GROUP/CLASS, add --config.levels=2."
            raise UserError(
                f"{self.path} gives no group for {some(missing)}. "
                f"It needs a class,group row for each class of the data.{hint}"
            )
        return Taxonomy([e.group for e in found.values()], [e.ancestors for e in found.values()])


def read_groups(path: PathLike) -> Grouping:
    rows = [row for row in read_columns(path, _TITLES) if row.cells[0]]
    spelt = spellings(Path(path), (row.cells[1] for row in rows))
    entries: dict[str, _Entry] = {}
    for line, (name, group, ancestors) in rows:
        if spelt[group]:
            first = entries.setdefault(name, _Entry(line, spelt[group], ancestors))
            if first.group != spelt[group]:
                raise UserError(
                    f"{path}, line {line} puts {name} in {group!r}, but line {first.line} puts it "
                    f"in {first.group!r}. Keep one of them."
                )
    return Grouping(path, entries)


def taxonomy_of(
    classes: Sequence[str], grouping: Grouping | None, own: Mapping[str, str], config: ConfigDict
) -> Taxonomy | None:
    """Group `classes` by the file if there is one, and else by the data's `own` groups."""
    taxonomy = None
    if grouping:
        taxonomy = grouping.taxonomy(classes)
    elif all(name in own for name in classes):
        taxonomy = Taxonomy([own[name] for name in classes], [""] * len(classes))
    if config.hierarchy.kind == "flat" and not config.hierarchy.group_loss:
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
