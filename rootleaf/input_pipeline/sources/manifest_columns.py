"""What a manifest's columns mean: as the config names them, or as their titles and cells show."""

import re
from collections.abc import Iterable

from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, Options
from rootleaf.input_pipeline.names import is_one_to_one, names_image, split_named, words
from rootleaf.input_pipeline.sources.manifest_files import Finder
from rootleaf.input_pipeline.tables.labels import loosely
from rootleaf.input_pipeline.tables.table import Table

_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", ""), False),
}
_FLAG_TITLE = re.compile(
    r"(is|in|for)?(val|valid|validation|train|training|test|holdout)(?:image|img|set)?"
)
_BOX_TITLE = re.compile(r"(roi|b?box)?([xy](min|max|center)?|w|h|width|height)")
_NUMBER = re.compile(r"-?[\d.]+")


def _given_columns(table: Table, options: Options) -> dict[str, list[int]]:
    """Return the columns that the config names, by title or number. "none" turns a role off."""
    titles, given = [table.title(i) for i in range(table.width)], {}
    for role, wanted in options.columns.items():
        found = [i for i, title in enumerate(titles) if loosely(title) == loosely(wanted)]
        found += [i for i in range(table.width) if str(i + 1) == wanted]
        if found or wanted == "none":
            given[role] = found[:1]
        elif not options.is_inherited:
            raise UserError(
                f"columns.{role} is {wanted!r}, but {table.path} has {some(titles, 20)}."
            )
    return given


class Columns:
    """Gives each role its columns, by number. A column that has one role is free for no other."""

    def __init__(self, table: Table, options: Options, finder: Finder, needs_labels: bool) -> None:
        self._table = table
        # Notes and totals fill one or two cells, and must not count against a column.
        rows = [row.cells for row in table.rows if len(row.cells) >= table.width]
        rows = rows if 2 * len(rows) > len(table.rows) else [row.cells for row in table.rows]
        self._count = len(rows)
        self._values = [{c[i] for c in rows if i < len(c)} - {""} for i in range(table.width)]
        self._words = ["".join(words(table.title(i))) for i in range(table.width)]
        self._given = _given_columns(table, options)
        taken = {i for columns in self._given.values() for i in columns}
        filled = (i for i in range(table.width) if self._values[i] or i in table.named("label"))
        self._free = [i for i in filled if i not in taken]

        self.path = self._best_path(self._take("path", self._paths()), finder)
        self._split = self._take("split", filter(self._holds_splits, self._free))
        labels = self._take("label", table.named("label"))
        self.one_hot = [] if labels else self._take("one-hot", self._one_hot())
        self._split = self._split or self._take("split", filter(self._marks_split, self._free))
        fits_pattern = options.label_pattern and any(map(options.label_in, self._values[self.path]))
        if not (labels or self.one_hot or fits_pattern):
            last_resort = table.named("subject", "group") if needs_labels else []
            labels = self._take("label", self._unexplained() or last_resort)
        self.label = self._best_label(labels) if labels else None
        self.subjects = self._take("subject", table.named("subject"))
        groups = self._take("group", table.named("group"))
        self.group = groups[0] if groups and options.levels == 2 else None

    def _take(self, role: str, found: Iterable[int]) -> list[int]:
        found = [i for i in found if i in self._free]
        self._free = [i for i in self._free if i not in found]
        return self._given.get(role, found)

    def _paths(self) -> list[int]:
        table = self._table
        embedded = [table.titles.index(title) for title in table.sheet.image_columns]
        images = [i for i in self._free if any(map(names_image, self._values[i]))]
        if "path" in self._given:
            return images
        return embedded or images or table.named("path") or self._free[:1]

    def _holds_splits(self, column: int) -> bool:
        """Under any title, and in spite of an odd cell, which `splits` will then find."""
        values = self._values[column]
        splits = [split_named(value) for value in values if len(words(value)) == 1]
        if column in self._table.named("split") or 0 < len(values) == sum(map(bool, splits)):
            return len(self._free) > 1 or bool(self._table.titles)
        is_likely = len(set(splits) - {""}) > 1 and 2 * sum(map(bool, splits)) >= len(values)
        return is_likely and column not in self._table.named("label")

    def _flagged_split(self, column: int) -> str:
        match = _FLAG_TITLE.fullmatch(self._words[column])
        return split_named(match[2]) if match else ""

    def _asks_split(self, column: int) -> bool:
        """Whether the title is one such as is_test. A bare "train" may head a one-hot class."""
        return bool(self._flagged_split(column)) and self._words[column].startswith(("i", "for"))

    def _marks_split(self, column: int) -> bool:
        has_flags = any(value.lower() in _FLAGS for value in self._values[column])
        return self._asks_split(column) or (has_flags and bool(self._flagged_split(column)))

    def _one_hot(self) -> list[int]:
        flags = [i for i in self._free if all(v.lower() in _FLAGS for v in self._values[i])]
        flags = [i for i in flags if not self._asks_split(i)]
        is_plain = self._table.titles and len(flags) > 1 and set(self._unexplained()) <= set(flags)
        return flags if is_plain else []

    def _unexplained(self) -> list[int]:
        """Return the free columns that are no index, box or caption, and have no other role."""
        table = self._table
        numbers = [i for i in self._free if all(map(_NUMBER.fullmatch, self._values[i]))]
        box = [i for i in numbers if not table.titles or _BOX_TITLE.fullmatch(self._words[i])]
        is_box = len(box) > 1 if table.titles else len(box) == 4
        left = []
        for i in self._free:
            is_unique = len(self._values[i]) == self._count > (2 if i in numbers else 20)
            if not (is_unique or (is_box and i in box) or self._asks_split(i)):
                left.append(i)
        return [i for i in left if i not in table.named("subject", "group")]

    def _only(self, role: str, candidates: list[int]) -> int:
        """Return the one candidate, or the one that has the role's very name."""
        chosen = [i for i in candidates if self._words[i] == role] or candidates
        if len(chosen) != 1:
            titles = " or ".join(map(self._table.title, candidates)) or "no column"
            raise UserError(
                f"In {self._table.path}, the {role}s could be {titles}. "
                f"Name the right column with --config.columns.{role}=TITLE, or by its number."
            )
        return chosen[0]

    def _best_path(self, candidates: list[int], finder: Finder) -> int:
        """Columns that lead to fewer files, or to the same ones, are no rivals."""
        if len(candidates) > 1 and not self._table.sheet.image_columns:
            tops = {i: self._table.column(i)[:50] for i in candidates}
            found = {i: finder.find(top, [""] * len(top)) for i, top in tops.items()}
            counts = {i: sum(map(bool, files)) for i, files in found.items()}
            best, *tied = (i for i in candidates if counts[i] == max(counts.values()))
            candidates = [best, *(i for i in tied if found[i] != found[best])]
        return self._only("path", candidates)

    def _best_label(self, candidates: list[int]) -> int:
        """If the columns say the same thing, names are preferred to numbers."""
        rows = set(filter(all, zip(*map(self._table.column, candidates), strict=True)))
        if not is_one_to_one(rows):
            return self._only("label", candidates)
        candidates = sorted(candidates, key=lambda i: self._words[i] != "label")
        return min(candidates, key=lambda i: all(map(str.isdecimal, self._values[i])))

    def labels(self, rows: list[int]) -> list[str]:
        table = self._table
        if self.label is not None:
            return table.names(self.label, rows)
        labels, columns = [], {table.checked(table.title(i)): table.column(i) for i in self.one_hot}
        for row in rows:
            marked = [name for name, cells in columns.items() if _FLAGS.get(cells[row].lower())]
            if len(marked) > 1:
                problem = f": an image has one class, but this has {' and '.join(marked)}."
                raise table.mistake(row, problem)
            labels.append("".join(marked))
        return labels

    def splits(self) -> list[str | None]:
        """Return each row's split: "" if the table gives none, and None if its cells are odd."""
        if not self._split:
            return [""] * len(self._table.rows)
        rows = list(zip(*map(self._table.column, self._split), strict=True))
        meanings = {cells: self._split_meant(cells) for cells in set(rows)}
        return [meanings[cells] for cells in rows]

    def _split_meant(self, cells: tuple[str, ...]) -> str | None:
        flagged = [self._flagged_split(i) for i in self._split]
        if all(flagged) and all(cell.lower() in _FLAGS for cell in cells):
            marked = {s for s, cell in zip(flagged, cells, strict=True) if _FLAGS[cell.lower()]}
            unmarked = [split for split in (TRAIN, TEST, VALIDATION) if split not in flagged]
            found = marked or set(unmarked[:1])
        else:
            found = set(map(split_named, cells))
        return (found.pop() or None) if len(found) == 1 else None

    def odd_split(self, row: int) -> UserError:
        table = self._table
        cells = " and ".join(
            f"{table.column(i)[row]!r} under {table.title(i)}" for i in self._split
        )
        return table.mistake(
            row,
            f": the split is {cells}, but must mean one of train, validation and test. Mend it, "
            "or name another column, or none, with --config.columns.split.",
        )

    def describe(self) -> str:
        single = {"images": self.path, "labels": self.label, "groups": self.group}
        roles = {role: [i] for role, i in single.items() if i is not None}
        roles |= {"one-hot labels": self.one_hot, "splits": self._split, "subjects": self.subjects}
        used = {i for columns in roles.values() for i in columns}
        unused = [self._table.title(i) for i, v in enumerate(self._values) if v and i not in used]
        titles = {role: some(map(self._table.title, columns)) for role, columns in roles.items()}
        text = ", ".join(f"{role} from {title}" for role, title in titles.items() if title)
        return f"{text} (not used: {some(unused)})" if unused else text
