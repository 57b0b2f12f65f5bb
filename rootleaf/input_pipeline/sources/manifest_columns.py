"""What a manifest's columns mean, from their headers and from what they hold."""

import re
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named, words
from rootleaf.input_pipeline.sources.manifest_files import Finder
from rootleaf.input_pipeline.tables.table import Row, Table, named_columns, names_image

_FLAGS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", ""), False),
}
_FLAG_TITLE = re.compile(r"(?:is|in)?(val|valid|validation|train|training|test)(?:image|set)?")


class Columns:
    """Reads a row's file name, label, group and split."""

    def __init__(self, path: Path, table: Table, files: Finder) -> None:
        self._path, self._table = path, table
        full = [row for row in table.rows if len(row.cells) > 1] or table.rows
        self._values = [{row.cell(i) for row in full} - {""} for i in range(table.width)]
        named = named_columns(table.header)
        filled = [i for i in range(table.width) if self._values[i]]

        # "name" and "id" also head labels and row numbers.
        paths = [i for i in filled if any(map(names_image, self._values[i]))] or named["path"]
        self.path = self._best_path(paths, files)

        def is_index(i: int) -> bool:
            values = self._values[i]
            return len(values) > max(2, len(full) - 2) and all(v.isdecimal() for v in values)

        rest = [i for i in filled if i not in paths and (i in named["label"] or not is_index(i))]
        self._split = self._split_column(rest, named["split"])
        rest = [i for i in rest if i != self._split]
        self.group = next((i for i in named["group"] if i in rest), None)

        flags = [i for i in rest if self._holds_flags(i)]
        labels = [i for i in named["label"] if i != self._split]
        # With a column for each class, a class may be called anything, even "train".
        has_label = any(self._words(i) != ["y"] for i in labels)
        is_one_hot = table.header and not has_label and len(flags) > 1 and flags == rest
        self._one_hot = flags if is_one_hot else []
        self._split_flags = {
            i: split_named(match[1])
            for i in flags
            if not is_one_hot and (match := _FLAG_TITLE.fullmatch("".join(self._words(i))))
        }
        others = [i for i in rest if i not in self._split_flags and i not in named["split"]]
        guesses = [i for i in others if i != self.group] or others
        self.label = None if is_one_hot else self._best_label(labels or guesses)

    def _words(self, column: int) -> list[str]:
        return words(self._table.title(column))

    def _holds_flags(self, column: int) -> bool:
        return all(value.lower() in _FLAGS for value in self._values[column])

    def _best_path(self, candidates: list[int], files: Finder) -> int:
        if not candidates:
            raise UserError(f"{self._path} has no column of image files. Head one 'path'.")
        plain = [i for i in candidates if self._words(i) == ["path"]]
        if len(candidates) == 1 or plain:
            return (plain or candidates)[0]
        sample = self._table.rows[:: len(self._table.rows) // 200 + 1]
        found = {i: [files.direct(row.cell(i)) for row in sample] for i in candidates}
        if not any(map(any, found.values())):
            found = {i: [[*files.anywhere(r.cell(i)), None][0] for r in sample] for i in candidates}
        counts = {i: sum(map(bool, paths)) for i, paths in found.items()}
        best, *tied = (i for i in candidates if counts[i] == max(counts.values()))
        if any(found[i] != found[best] for i in tied):
            raise UserError(
                f"{self._path} has several columns of files. Head the right one 'path'."
            )
        return best

    def _split_column(self, columns: list[int], named: list[int]) -> int | None:
        for i in columns if len(columns) > 1 else ():  # under any header, such as "type"
            if all(len(words(value)) == 1 and split_named(value) for value in self._values[i]):
                return i
        for i in (i for i in named if self._values[i]):
            may_be_other = {"dataset", "stage", "phase"} & {*self._words(i)}
            if not may_be_other or any(map(split_named, self._values[i])):
                return i
        return None

    def _best_label(self, candidates: list[int]) -> int:
        if not candidates:
            raise UserError(f"{self._path} has no column of labels. Give it one, headed 'label'.")
        tuples = {tuple(row.cell(i) for i in candidates) for row in self._table.rows}
        tuples = set(filter(all, tuples))
        plain = [i for i in candidates if self._words(i) == ["label"]]
        if all(len({*column}) == len(tuples) for column in zip(*tuples, strict=True)):
            # They say the same thing, so prefer names to numbers.
            return min(
                [*plain, *candidates], key=lambda i: all(map(str.isdecimal, self._values[i]))
            )
        if len(plain) == 1:
            return plain[0]
        titles = " or ".join(map(self._table.title, candidates))
        raise UserError(
            f"In {self._path}, the labels could be {titles}. Head the right one 'label'."
        )

    def _mistake(self, row: Row, problem: str) -> UserError:
        return UserError(f"{self._path}, line {row.line}: {problem}.")

    def label_of(self, row: Row) -> str:
        if self.label is not None:
            return row.cell(self.label)
        marked = [self._table.title(i) for i in self._one_hot if _FLAGS[row.cell(i).lower()]]
        if len(marked) > 1:
            raise self._mistake(row, f"an image has one class, but this has {' and '.join(marked)}")
        return "".join(marked)

    def split_of(self, row: Row) -> str:
        if self._split is not None:
            cell = row.cell(self._split)
            if split := split_named(cell):
                return split
            raise self._mistake(
                row, f"the split is {cell!r}, but must be train, validation or test"
            )
        if not self._split_flags:
            return ""
        marked = [split for i, split in self._split_flags.items() if _FLAGS[row.cell(i).lower()]]
        unmarked = [s for s in (TRAIN, TEST, VALIDATION) if s not in self._split_flags.values()]
        if len(marked) > 1 or not (marked or unmarked):
            raise self._mistake(row, "it must be marked for exactly one split")
        return (marked or unmarked)[0]
