"""Finding the files that a manifest's cells name."""

import collections
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import Options
from rootleaf.input_pipeline.names import (
    class_name,
    names_container,
    names_image,
    names_masks,
    split_named,
)
from rootleaf.input_pipeline.sources.masks import looks_like_mask
from rootleaf.input_pipeline.sources.walking import HEAT_MAP_SUFFIX, ignoring, walk

# On a million rows, Path costs several times as much as os.path.
# ruff: noqa: PTH111, PTH112, PTH113, PTH118, PTH208

_MOST_NAMESAKES = 9  # a name that more files share is ambiguous whatever its split


def _folded(path: str) -> str:
    return class_name(path).casefold()


def _index(paths: Iterable[str]) -> dict[str, list[str]]:
    """File each path under its endings, with and without the extension. "/" marks a whole one."""
    index = collections.defaultdict(list)
    for path in paths:
        key = "/" + _folded(path)
        while key:
            index[key].append(path)
            if names_image(key):
                index[key.rpartition(".")[0]].append(path)
            key = key.partition("/")[2]
    return index


def split_of_folder(path: str) -> str:
    return next(filter(None, map(split_named, reversed(path.split("/")[:-1]))), "")


class Finder:
    """A name matches in any case or spelling of accents, and without its extension."""

    def __init__(self, table: Path, options: Options) -> None:
        self._table, self._ignore = table, options.ignore
        self.is_ignored = ignoring(f"{options.ignore},*{HEAT_MAP_SUFFIX}")
        # The folder may be typed from beside the table, or from the current folder.
        typed = Path(options.image_folder).expanduser()
        folders = [f.absolute() for f in (table.parent / typed, typed) if f.is_dir()]
        if not folders and not options.is_inherited:
            raise UserError(f"image_folder is {typed}, but {table.parent} has no such folder.")
        self.folder = Path(os.path.normpath(folders[0] if folders else table.parent))
        self._is_given = bool(options.image_folder and folders)
        self._below = functools.cache(lambda f: _index(walk(f, self._ignore)[0].all_images()))
        self._entries = functools.cache(lambda f: _index(os.listdir(f) if os.path.isdir(f) else ()))

    def _at(self, folder: Path, cell: str) -> list[str]:
        """Return the files at the end of a path that starts in `folder`."""
        path = os.path.join(folder, os.path.expanduser(cell))
        if os.path.isfile(path):
            return [path]
        paths = [str(folder)]
        for part in cell.split("/"):
            key = "/" + _folded(part)
            if part in ("", ".", ".."):
                paths = [f"{path}/{part}" for path in paths]
            else:
                paths = [f"{p}/{name}" for p in paths for name in self._entries(p).get(key, ())]
        return [path for path in paths if os.path.isfile(path)]

    def _search(self, cells: list[str], splits: list[str]) -> list[list[str]]:
        """Find paths that start in a sub-folder, or above, as on the machine that wrote them."""
        index, found = self._below(self.folder), []
        for cell in map(_folded, cells):
            # A path may also end a URL's query, as in ?d=images/1.jpg.
            endings = ("/" + cell[i + 1 :] for i, letter in enumerate(cell) if letter in "/=")
            found.append(next(filter(None, map(index.get, [cell.lstrip("./"), *endings])), []))
        # Splits may use the same names. One that has a folder of its own is sought only there.
        housed = {
            split
            for paths, split in zip(found, splits, strict=True)
            if split and split in map(split_of_folder, paths[:_MOST_NAMESAKES])
        }
        files = []
        for paths, split in zip(found, splits, strict=True):
            if split in housed and len(paths) <= _MOST_NAMESAKES:
                paths = [path for path in paths if split_of_folder(path) == split]
            files.append([f"{self.folder}/{path}" for path in paths[:2]])
        return files

    def _beside(self, cells: list[str]) -> list[Path]:
        """Return those of the folder above and the folders in it where the paths could start."""
        above = self.folder.parent
        folders = [] if self._is_given else [above, *above.glob("[!.]*/")]
        folders = [f for f in folders if f != self.folder and os.access(f, os.R_OK | os.X_OK)]
        return [f for f in folders if all(self._at(f, cell) for cell in cells[:3])]

    def find(self, cells: list[str], splits: list[str]) -> list[list[str]]:
        """Return the files that each cell could mean. `splits` are the rows', or ""."""
        cells = [cell.replace("\\", "/") for cell in cells]
        found = [self._at(self.folder, cell) for cell in cells]
        # Search only if no path starts here, so that a missing file gets no stand-in.
        is_searched = not any(found)
        if is_searched:
            found = self._search(cells, splits)
        if not any(found):
            above = self.folder.parent
            folders = [f for f in self._beside(cells) if f == above or names_container(f.name)]
            return [[path for folder in folders for path in self._at(folder, c)] for c in cells]

        cell, first = next((c, Path(ps[0])) for c, ps in zip(cells, found, strict=True) if ps)
        if not self._is_given and (is_searched or not names_image(cell)) and looks_like_mask(first):
            rivals = (Path(self._at(folder, cell)[0]) for folder in self._beside([cell]))
            if names_masks(first.parent.name) or not all(map(looks_like_mask, rivals)):
                raise UserError(
                    f"In {self._table}, {cell} leads to {first}, which looks like a mask. "
                    "Name the folder of the photos with --config.image_folder=FOLDER."
                )
        return found
