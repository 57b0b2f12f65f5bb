"""Decoding each image once, into a cache on disk.

A cache serves one `Decoder`. Its pixels are only ever appended, and its SQLite index names a row
only after the row is on disk. So runs can share it, an interrupted fill continues, and adding a
photo decodes just that photo.
"""

import contextlib
import functools
import os
import shutil
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import cache_folder
from rootleaf.input_pipeline.decoding import Decoded, Decoder, digest_of
from rootleaf.input_pipeline.listing import Listing
from rootleaf.input_pipeline.parallel import decode_slabs

_VERSION = 3  # raise it when the decoder's output changes
_SLAB_BYTES = 16_000_000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (stamp TEXT PRIMARY KEY, digest, pixel_digest, peak, problem)
WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS pixels (digest TEXT PRIMARY KEY, row INTEGER, checksum) WITHOUT ROWID;
"""


class Entry(NamedTuple):
    digest: str  # of the file's bytes
    pixel_digest: str = ""
    peak: int | None = None
    problem: str = ""
    row: int | None = None  # None if the pixels are not stored
    checksum: int | None = None  # of the stored pixels


class RowFile:
    """Rows of one shape in a file. Unlike a memory map, reading adds nothing to our footprint."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: type) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._path, self._shape, self._dtype = path, shape, dtype
        self._lock = threading.Lock()

    def read(self, rows: np.ndarray) -> np.ndarray:
        out: np.ndarray = np.empty((len(rows), *self._shape), self._dtype)
        with self._lock:
            for row, target in zip(rows.tolist(), out, strict=True):
                self._file.seek(row * target.nbytes)
                if self._file.readinto(target) != target.nbytes:
                    raise UserError(f"The cache {self._path} was cut short. Repeat the command.")
        return out


class ImageCache:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._shape = decoder.image_size, decoder.image_size, 3
        self._row_bytes = 3 * decoder.image_size**2
        settings = digest_of(f"{_VERSION} {decoder}".encode())[:8]
        self._folder = cache_folder("images", f"{decoder.image_size}px-{settings}")
        self._pixels = self._folder / "pixels.bin"

    def reader(
        self, entries: Sequence[Entry], decode: Callable[[int], np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a reader of `entries`. One whose pixels are damaged is decoded and put right."""
        stored, sums = np.array([(entry.row or 0, entry.checksum or 0) for entry in entries]).T
        file = RowFile(self._pixels, self._shape, np.uint8)
        warn_once = functools.cache(console.warn)

        def read(numbers: np.ndarray) -> np.ndarray:
            images = file.read(stored[numbers])
            found = np.fromiter(map(zlib.crc32, images), np.int64, len(images))
            for place in np.flatnonzero(found != sums[numbers]):
                warn_once(f"The image cache {self._folder} is damaged, and is being mended.")
                images[place] = decode(int(numbers[place]))
                with self._pixels.open("r+b") as pixels:
                    pixels.seek(stored[numbers[place]] * self._row_bytes)
                    pixels.write(images[place])
            return images

        return read

    @contextlib.contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._folder / "index.db", 600)) as index:
                index.executescript(_SCHEMA)
                self._pixels.open("ab").close()
                with index:  # forget any rows that the pixel file has lost
                    index.execute("BEGIN IMMEDIATE")
                    index.execute("DELETE FROM pixels WHERE row >= ?", [self._row_count()])
                yield index
        except (sqlite3.Error, OSError) as error:
            raise UserError(
                f"The image cache {self._folder} failed: {error}. "
                "Free some space, delete that folder, or set ROOTLEAF_CACHE to another."
            ) from error

    def _row_count(self) -> int:
        return self._pixels.stat().st_size // self._row_bytes

    def _add(
        self, index: sqlite3.Connection, stamps: Sequence[str], slab: list[Decoded], store: bool
    ) -> None:
        with index, self._pixels.open("r+b") as file:
            index.execute("BEGIN IMMEDIATE")  # also the lock on the pixel file
            row = self._row_count()
            file.seek(row * self._row_bytes)
            for stamp, decoded in zip(stamps, slab, strict=True):
                digest, pixels, peak, problem, pixel_digest = decoded
                facts = stamp, digest, pixel_digest, peak, problem
                index.execute("REPLACE INTO files VALUES (?,?,?,?,?)", facts)
                if store and pixels is not None:
                    content = np.ascontiguousarray(pixels).data
                    values = digest, row, zlib.crc32(content)
                    if index.execute(
                        "INSERT OR IGNORE INTO pixels VALUES (?,?,?)", values
                    ).rowcount:
                        file.write(content)
                        row += 1
            file.flush()
            os.fsync(file.fileno())

    def fill(self, listing: Listing, limit_bytes: float) -> list[Entry]:
        """Decode what is new in `listing`, and return an entry for each sample.

        Pixels are stored only if all of them fit in `limit_bytes` and in half the free space.
        """
        stamps = [
            digest_of(sample.stamp.encode(errors="surrogatepass")) for sample in listing.samples
        ]
        with self._index() as index:

            def look_up() -> list[Entry | None]:
                query = (
                    "SELECT digest, pixel_digest, peak, problem, row, checksum "
                    "FROM files LEFT JOIN pixels USING (digest) WHERE stamp = ?"
                )
                with index:
                    index.execute("BEGIN")  # one lock for all the queries
                    found = (index.execute(query, [stamp]).fetchone() for stamp in stamps)
                    return [Entry(*entry) if entry else None for entry in found]

            known = look_up()
            unstored = [i for i, e in enumerate(known) if not e or (e.row is None and e.digest)]
            store = (
                len(stamps) * self._row_bytes <= limit_bytes
                and len(unstored) * self._row_bytes <= shutil.disk_usage(self._folder).free / 2
            )
            todo = unstored if store else [i for i, entry in enumerate(known) if not entry]
            if todo:
                done, slab_size = 0, min(_SLAB_BYTES // self._row_bytes + 1, 256)
                with console.progress("Decoding", len(todo), "images") as advance:
                    images = map(listing.fetch, todo)
                    for slab in decode_slabs(self._decoder, images, slab_size, hash_pixels=True):
                        slab_stamps = [stamps[i] for i in todo[done : done + len(slab)]]
                        self._add(index, slab_stamps, slab, store)
                        done += len(slab)
                        advance(len(slab))
                known = look_up()
        return [entry for entry in known if entry]
