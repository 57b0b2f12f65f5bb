"""Finding the images and tables under a folder."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from rootleaf.input_pipeline.decoding import is_image
from rootleaf.input_pipeline.listing import Skipped
from rootleaf.input_pipeline.names import IMAGE_SUFFIXES, TABLE_SUFFIXES, class_name

HEAT_MAP_SUFFIX = ".heatmap.png"

# Pictures that a user would miss. Most camera raws would open as TIFF, giving just a thumbnail.
_UNSUPPORTED_SUFFIXES = tuple(
    ".arw .cr2 .cr3 .dng .nef .orf .raf .rw2 .svg .psd .eps .jxl .dcm .exr".split()
)
_SIDECAR_SUFFIXES = tuple(".xml .xmp .md .thm .aae .db .ini .bak".split())
_SYSTEM_NAMES = frozenset(
    "__macosx,__pycache__,@eadir,@recycle,#recycle,$recycle.bin,lost+found,"
    "system volume information".split(",")
)


@dataclasses.dataclass(eq=False)
class Folder:
    """Paths start at the root of the walk. They are text, which is much faster than `Path`."""

    path: str
    images: list[str] = dataclasses.field(default_factory=list)
    tables: list[str] = dataclasses.field(default_factory=list)
    children: list["Folder"] = dataclasses.field(default_factory=list)  # those that hold images
    imageless_children: list["Folder"] = dataclasses.field(default_factory=list)
    height: int = -1  # how many folders down the deepest image is; -1 if there is none
    has_heat_maps: bool = False

    @property
    def name(self) -> str:
        return class_name(self.path.rpartition("/")[2])

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for child in self.children:
            yield from child.all_images()

    def count(self) -> int:
        return len(self.images) + sum(child.count() for child in self.children)


def file_stamp(path: str | Path) -> str:
    info = os.stat(path)  # noqa: PTH116
    return f"{os.fsencode(path)!r} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


def ignoring(patterns: str) -> Callable[[str], bool]:
    """Return the test for `config.ignore`. A pattern matches any run of whole names in a path."""
    cleaned = [part.strip().replace("\\", "/").strip("/") for part in patterns.split(",")]
    globs = [f"*/{class_name(part).removeprefix('./')}/*" for part in cleaned if part]
    regex = re.compile("|".join(map(fnmatch.translate, globs)), re.IGNORECASE)
    return lambda path: bool(globs and regex.match(f"/{class_name(path)}/"))


def _is_our_run(folder: str) -> bool:
    """Other programs write a run.json too. Ours starts with these two keys."""
    record = Path(folder, "run.json")
    if not record.is_file():
        return False
    with record.open("rb") as file:
        return bool(re.match(rb'\s*\{\s*"format_version":\s*\d+,\s*"recipe"', file.read(200)))


def walk(root: Path, ignore: str = "") -> tuple[Folder, list[Skipped]]:
    """Return the tree under `root` without hidden and system entries, and the unusable files."""
    unusable, is_ignored = [], ignoring(ignore)

    # Real paths find the loops. Inodes would not: on some network drives they are all 0.
    def visit(path: str, above: frozenset[Path]) -> Folder:
        folder, prefix = Folder(path), f"{path}/" if path else ""
        for entry in sorted(os.scandir(root / path), key=lambda entry: entry.name):
            name, own = entry.name.lower(), prefix + entry.name
            if name.startswith((".", "~$")) or name in _SYSTEM_NAMES or is_ignored(own):
                continue
            if entry.is_symlink() and not Path(entry).exists():
                unusable.append(Skipped(own, "a link that leads nowhere"))
            elif entry.is_dir():
                real = Path(entry).resolve()
                if real in above or _is_our_run(entry.path):
                    continue
                child = visit(own, above | {real})
                if child.height >= 0:
                    folder.children.append(child)
                elif not child.has_heat_maps:
                    folder.imageless_children.append(child)
            elif not entry.is_file() or name.endswith(_SIDECAR_SUFFIXES):
                continue
            elif name.endswith(HEAT_MAP_SUFFIX):
                folder.has_heat_maps = True
            elif name.endswith(TABLE_SUFFIXES):
                folder.tables.append(own)
            elif name.endswith(_UNSUPPORTED_SUFFIXES):
                reason = f"{Path(name).suffix} files are not supported; export it as a JPEG"
                unusable.append(Skipped(own, reason))
            elif name.endswith(IMAGE_SUFFIXES) or is_image(Path(entry)):
                folder.images.append(own)
        heights = [child.height + 1 for child in folder.children]
        folder.height = max(heights, default=0 if folder.images else -1)
        return folder

    real_root = root.resolve()
    return visit("", frozenset([real_root, *real_root.parents])), unusable
