"""Finding the file that a manifest's cell names."""

import collections
import functools
import os
from pathlib import Path, PureWindowsPath

from rootleaf.input_pipeline.listing import class_name
from rootleaf.input_pipeline.sources.walking import IMAGE_SUFFIXES, walk


def _folded(text: str) -> str:
    return class_name(text).casefold()


def _spellings(name: str) -> set[str]:
    stem, suffix = os.path.splitext(_folded(name))  # noqa: PTH122
    return {stem + suffix, stem} if suffix in IMAGE_SUFFIXES else {stem + suffix}


class Finder:
    """A name matches in any case or spelling of accents, and without its extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = functools.cache(self._list)

    @staticmethod
    def _list(folder: Path) -> dict[str, list[str]]:
        entries = collections.defaultdict(list)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
            for key in _spellings(name):
                entries[key].append(name)
        return dict(entries)

    def direct(self, cell: str) -> Path | None:
        """Return the file at the end of `cell`'s path, which starts in the manifest's folder."""
        typed = Path(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111
        # Unlike Path's, this test takes text that is too long to be a name.
        if os.path.isfile(self._folder / typed):  # noqa: PTH113
            return self._folder / typed
        path = self._folder
        for part in typed.parts:
            names = self._entries(path).get(_folded(part), [])
            if len(names) != 1:
                return None
            path /= names[0]
        return path if path.is_file() else None

    @functools.cached_property
    def _by_name(self) -> dict[tuple[str, ...], list[Path]]:
        """Every image under each ending of its path. A whole path also stands after a ""."""
        index = collections.defaultdict(list)
        for path in walk(self._folder)[0].all_images():
            folders = ["", *map(_folded, path.relative_to(self._folder).parent.parts)]
            for name in _spellings(path.name):
                for start in range(len(folders) + 1):
                    index[(*folders[start:], name)].append(path)
        return dict(index)

    def anywhere(self, cell: str) -> list[Path]:
        """Return the images that `cell` could mean if its path starts in some other folder.

        That is a sub-folder, or a folder above, perhaps on the machine that wrote the manifest.
        """
        parts = tuple(map(_folded, PureWindowsPath(cell).parts))
        keys = [parts, *(("", *parts[start:]) for start in range(1, len(parts)))]
        return next(filter(None, map(self._by_name.get, keys)), [])
