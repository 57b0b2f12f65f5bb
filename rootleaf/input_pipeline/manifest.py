"""A CSV file of paths, labels and perhaps splits."""

import collections
import functools
import os
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import (
    TRAIN,
    VALIDATION,
    Listing,
    Sample,
    Skipped,
    class_name,
    split_named,
    words,
)
from rootleaf.input_pipeline.manifest_labels import spellings
from rootleaf.input_pipeline.manifest_table import (
    Row,
    Table,
    mentions_image,
    names_image,
    read_table,
)
from rootleaf.input_pipeline.walking import file_stamp, walk

_IS_VALIDATION = {"true": VALIDATION, "1": VALIDATION, "false": TRAIN, "0": TRAIN}


class _Files:
    """Finds the file that a cell names, relative to the manifest's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """Every image under each ending of its path, with and without the extension."""
        index = collections.defaultdict(list)
        for path in walk(self.folder)[0].all_images():
            parts = self._folded(path.relative_to(self.folder).as_posix()).split("/")
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {ending, ending.removesuffix(path.suffix.casefold())}:
                    index[key].append(path)
        return dict(index)

    @staticmethod
    def _folded(text: str) -> str:
        return class_name(text).casefold()

    def exact(self, cell: str) -> Path | None:
        path = self.folder / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
        return path if os.path.isfile(path) else None  # noqa: PTH113 (takes over-long text too)

    def matches(self, cell: str, anywhere: bool) -> list[Path]:
        """Return the files that `cell` could mean, in any case or spelling of accents."""
        if path := self.exact(cell):
            return [path]
        key = self._folded(Path(cell.replace("\\", "/")).as_posix())
        found = self._by_ending.get(key, [])
        depth = len(self.folder.parts) + key.count("/") + 1
        return [path for path in found if anywhere or len(path.parts) == depth]


def _path_column(table: Table, files: _Files) -> int:
    candidates = table.columns["path"]
    sample = table.rows[:: len(table.rows) // 200 + 1]

    def exact(column: int) -> int:
        return sum(bool(files.exact(row.cell(column))) for row in sample)

    def loose(column: int) -> int:
        return sum(bool(files.matches(row.cell(column), anywhere=True)) for row in sample)

    return max(candidates, key=exact if any(map(exact, candidates)) else loose)


def _label_column(path: Path, table: Table) -> int:
    candidates = table.columns["label"]
    if not candidates:
        raise UserError(f"{path} has no column of labels. Give it one, headed 'label'.")
    rows = [row for row in table.rows if all(row.cell(i) for i in candidates)]
    values = {i: {row.cell(i) for row in rows} for i in candidates}
    pairs = {tuple(row.cell(i) for i in candidates) for row in rows}
    titles = {i: table.header.cell(i) if table.header else f"column {i + 1}" for i in candidates}
    plain = [i for i in candidates if words(titles[i]) == ["label"]]
    if all(len(found) == len(pairs) for found in values.values()):
        # They say the same thing, so prefer names to numbers.
        return min([*plain, *candidates], key=lambda i: all(v.isdecimal() for v in values[i]))
    if len(plain) == 1:
        return plain[0]
    raise UserError(
        f"In {path}, the labels could be {' or '.join(titles.values())}. "
        "Head the right column 'label'."
    )


def _split(path: Path, table: Table, row: Row, column: int | None) -> str:
    if column is None:
        return ""
    cell = row.cell(column)
    is_flag = column in table.columns["is_validation"]
    split = _IS_VALIDATION.get(cell.lower()) if is_flag else split_named(cell)
    if not split:
        wanted = "true or false" if is_flag else "train, validation or test"
        raise UserError(f"{path}, line {row.line}: the split is {cell!r}, but must be {wanted}.")
    return split


def _split_column(table: Table) -> int | None:
    """Return the column of splits. One headed "dataset" or "stage" may hold something else."""
    for column in table.columns["split"] + table.columns["is_validation"]:
        cells = {row.cell(column) for row in table.rows} - {""}
        title = words(table.header.cell(column)) if table.header else []
        if any(map(split_named, cells)) or (cells and {"split", "is"} & {*title}):
            return column
    return None


def _is_remark(row: Row, name: str) -> bool:
    """Whether a row that names no file is a note or a total, rather than a file that has gone."""
    is_total = any(words(cell)[-1:] in (["total"], ["totals"], ["sum"]) for cell in row.cells)
    return not names_image(name) and (is_total or sum(map(bool, row.cells)) == 1)


def _locate(
    path: Path, table: Table, label_column: int
) -> tuple[list[tuple[Row, Path]], list[Skipped]]:
    """Return the rows that name a file, each with that file, and those that should but do not."""
    files = _Files(path.parent)
    column = _path_column(table, files)
    width = len((table.header or table.rows[0]).cells)
    # Search sub-folders only if the paths do not start here: a missing file has no stand-in.
    anywhere = not any(files.exact(row.cell(column)) for row in table.rows)
    located, skipped = [], []
    for row in table.rows:
        name, where = row.cell(column), f"{path}, line {row.line}"
        if any("\n" in cell.replace("\r", "\n") and mentions_image(cell) for cell in row.cells):
            raise UserError(f"{where}: a cell runs over the next rows. Is a quote left open?")
        found = files.matches(name, anywhere) if name else []
        if len(found) > 1:
            raise UserError(f"{where}: {name} could be {found[0]} or {found[1]}. Give its path.")
        if found and len(row.cells) > width and label_column == width - 1:
            raise UserError(
                f"{where} has {len(row.cells)} cells where {width} are expected. "
                "Put a name that holds the delimiter in double quotes."
            )
        if found:
            located.append((row, found[0]))
        elif not _is_remark(row, name):
            skipped.append(Skipped(name or path.name, f"line {row.line}: no such file"))
    return located, skipped


def list_manifest(path: Path, levels: int) -> Listing:
    table = read_table(path)
    if not table.columns["path"]:
        raise UserError(f"{path} has no column of image files. Give it one, headed 'path'.")
    label_column, split_column = _label_column(path, table), _split_column(table)
    located, skipped = _locate(path, table, label_column)
    name_columns = [*table.columns["group"][: levels - 1], label_column]
    spelt = {i: spellings(path, (row.cell(i) for row, _ in located)) for i in name_columns}

    samples, paths = [], []
    first_seen: dict[str, tuple[int, str, set[str]]] = {}
    for row, file in located:
        shown = Path(os.path.normpath(file))
        name = (
            shown.relative_to(path.parent) if path.parent in shown.parents else shown
        ).as_posix()
        parts = [spelt[i][row.cell(i)] for i in name_columns]
        if not all(parts):
            skipped.append(Skipped(name, f"line {row.line}: no label"))
            continue
        label, split = "/".join(parts), _split(path, table, row, split_column)
        line, first_label, splits = first_seen.setdefault(name, (row.line, label, set()))
        if label != first_label:
            raise UserError(
                f"{path}, line {row.line} labels {name} {label!r}, but line {line} labels it "
                f"{first_label!r}. Keep one of them."
            )
        if split not in splits:
            splits.add(split)
            samples.append(Sample(name, label, split, file_stamp(file)))
            paths.append(file)

    if not samples:
        example = f" ({skipped[0].path}, {skipped[0].reason})" if skipped else ""
        hint = "Fill in the labels." if located else f"Paths are relative to {path.parent}."
        raise UserError(f"{path} gives no labelled image{example}. {hint}")
    return Listing(samples, paths.__getitem__, skipped=skipped)
