"""Finding the image files under a folder."""

import dataclasses
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from rootleaf.input_pipeline.decoding import is_image

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .avif .heic .heif .hif "
    ".ppm .pgm .pbm .pnm .jp2 .tga".split()
)
# Pictures that a user would miss. Most camera raws would open as TIFF, giving just a thumbnail.
_UNSUPPORTED_SUFFIXES = frozenset(
    ".arw .cr2 .cr3 .dng .nef .orf .raf .rw2 .svg .psd .eps .jxl .dcm .exr".split()
)
_SIDECAR_SUFFIXES = frozenset(".txt .json .xml .xmp .csv .md .thm .aae .db .ini .bak".split())
_SYSTEM_NAMES = frozenset(
    "__macosx,__pycache__,@eadir,@recycle,#recycle,$recycle.bin,lost+found,"
    "system volume information".split(",")
)


@dataclasses.dataclass
class Folder:
    path: Path
    images: list[Path] = dataclasses.field(default_factory=list)
    children: list["Folder"] = dataclasses.field(default_factory=list)  # those that hold images
    empty_children: list[Path] = dataclasses.field(default_factory=list)
    height: int = -1  # how many folders down the deepest image is; -1 if there is none

    def all_images(self) -> Iterator[Path]:
        yield from self.images
        for child in self.children:
            yield from child.all_images()


def file_stamp(path: Path) -> str:
    info = path.stat()
    return f"{os.fsencode(path)!r} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


def walk(root: Path) -> tuple[Folder, list[tuple[Path, str]]]:
    """Return the tree under `root` without hidden and system entries, and the unusable files."""
    unusable = []

    def identity(path: Path) -> tuple[int, int]:
        info = path.stat()
        return info.st_dev, info.st_ino

    def visit(path: Path, above: frozenset[tuple[int, int]]) -> Folder:
        folder = Folder(path)
        above |= {identity(path)}
        for entry in sorted(path.iterdir(), key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name.casefold() in _SYSTEM_NAMES:
                continue
            suffix = entry.suffix.lower()
            if not entry.exists():
                unusable.append((entry, "a link that leads nowhere"))
            elif stat.S_ISDIR(mode := entry.stat().st_mode):
                if identity(entry) in above or (entry / "run.json").exists():
                    continue  # a link back up the tree, or one of our run folders
                child = visit(entry, above)
                if child.height < 0:
                    folder.empty_children.append(entry)
                else:
                    folder.children.append(child)
            elif not stat.S_ISREG(mode) or suffix in _SIDECAR_SUFFIXES:
                continue
            elif suffix in _UNSUPPORTED_SUFFIXES:
                unusable.append((entry, f"{suffix} files are not supported; export it as a JPEG"))
            elif suffix in IMAGE_SUFFIXES or is_image(entry):
                folder.images.append(entry)
        heights = [child.height + 1 for child in folder.children]
        folder.height = max(heights, default=0 if folder.images else -1)
        return folder

    return visit(root, frozenset(map(identity, root.resolve().parents))), unusable
