"""CIFAR-10 and CIFAR-100 as their publisher ships them: binary or Python, folder or archive."""

import io
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import TEST, TRAIN, Listing, Sample, array_listing

_IMAGE_BYTES = 3 * 32 * 32
_LARGEST_BYTES = 1_000_000_000  # of an archive, packed or unpacked; a real one has under 0.2 GB
_MOST_MEMBERS = 1000
_AGAIN = "Download or unpack it again."


class Edition(NamedTuple):
    meta: str
    train: tuple[str, ...]
    test: str
    label_bytes: int  # before each image in a binary file; 0 in the Python edition

    @property
    def files(self) -> tuple[str, ...]:
        return *self.train, self.test, self.meta


_BATCHES = tuple(f"data_batch_{i}" for i in range(1, 6))
_EDITIONS = (
    Edition("batches.meta.txt", tuple(f"{name}.bin" for name in _BATCHES), "test_batch.bin", 1),
    Edition("batches.meta", _BATCHES, "test_batch", 0),
    Edition("fine_label_names.txt", ("train.bin",), "test.bin", 2),
    Edition("meta", ("train",), "test", 0),
)
_GROUP_NAMES = "coarse_label_names.txt"  # of CIFAR-100's binary edition
_FILE_NAMES = {name for edition in _EDITIONS for name in edition.files} | {_GROUP_NAMES}


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values. Anything else in a pickle could run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.zeros(1).__reduce__()[0],
            ("numpy.core.multiarray", "scalar"): np.int64().__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
            ("_codecs", "encode"): str.encode,  # how protocol 2 spells bytes
        }
        key = module.replace("numpy._core", "numpy.core"), name
        if key not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")
        return allowed[key]


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(content: bytes) -> dict[str, Any]:
    fields = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
    return {_text(key): value for key, value in fields.items()}


def _names(files: dict[str, bytes], edition: Edition) -> tuple[list[str], list[str]]:
    """Return the names of the classes, and of CIFAR-100's groups."""
    if edition.label_bytes:
        groups = files.get(_GROUP_NAMES, b"") if edition.label_bytes == 2 else b""
        return files[edition.meta].decode("utf-8-sig").split(), groups.decode("utf-8-sig").split()
    meta = _unpickle(files[edition.meta])
    classes = meta.get("fine_label_names") or meta["label_names"]
    return [*map(_text, classes)], [*map(_text, meta.get("coarse_label_names", ()))]


class _Batch(NamedTuple):
    images: np.ndarray  # NHWC
    labels: np.ndarray
    coarse_labels: np.ndarray


def _records(content: bytes, edition: Edition, classes: int) -> _Batch:
    if edition.label_bytes:
        size = edition.label_bytes + _IMAGE_BYTES
        if not content or len(content) % size:
            raise ValueError(f"its {len(content):,} bytes are not whole records of {size:,}")
        records = np.frombuffer(content, np.uint8).reshape(-1, size)
        planes, labels = records[:, edition.label_bytes :], records[:, edition.label_bytes - 1]
        coarse = records[:, 0]
    else:
        batch = _unpickle(content)
        planes = batch["data"]
        labels = np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"], int)
        coarse = np.asarray(batch.get("coarse_labels", labels), int)
        if planes.dtype != np.uint8 or planes.shape != (len(labels), _IMAGE_BYTES):
            raise ValueError(f"it has {len(labels):,} labels for data of shape {planes.shape}")
    if labels.min() < 0 or labels.max() >= classes:
        raise ValueError(f"it has labels outside the {classes} classes in {edition.meta}")
    return _Batch(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels, coarse)


def _archive_files(path: Path) -> Iterator[tuple[str, bytes]]:
    """Read CIFAR's files into memory. Nothing is unpacked, so no member can write anywhere."""

    sizes: list[int] = []

    def wanted(name: str, size: int) -> bool:
        sizes.append(size)
        if max(sum(sizes), path.stat().st_size) > _LARGEST_BYTES or len(sizes) > _MOST_MEMBERS:
            raise UserError(
                f"{path} is over the limit of 1 GB or {_MOST_MEMBERS:,} files for a CIFAR archive. "
                "If it holds images, unpack it first."
            )
        return PurePosixPath(name).name in _FILE_NAMES

    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                if not info.is_dir() and wanted(info.filename, info.file_size):
                    yield info.filename, zipped.read(info)
        return
    with tarfile.open(path) as tar:
        for member in tar:
            if wanted(member.name, member.size) and member.isfile():
                yield member.name, tar.extractfile(member).read()  # type: ignore[union-attr]
        while tail := tar.fileobj.read(1 << 20):  # gzip verifies its checksum only at the very end
            wanted("", len(tail))


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in _FILE_NAMES if (path / name).is_file()}
    try:
        members = list(_archive_files(path))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise UserError(f"{path} is truncated or damaged ({reason}). {_AGAIN}") from error
    if not members:
        raise UserError(f"{path} is not a CIFAR archive. If it holds images, unpack it first.")
    return {PurePosixPath(name).name: content for name, content in members}


def find_folder(path: Path) -> Path | None:
    """Return `path`, or the one folder in it, if that holds CIFAR's files."""
    folders = [path, *sorted(path.glob("cifar*"))]
    found = [
        folder
        for folder in folders
        if any(sum((folder / name).is_file() for name in e.files) >= 2 for e in _EDITIONS)
    ]
    if len(found) > 1 and found[0] != path:
        raise UserError(f"{path} holds both {found[0].name} and {found[1].name}. Name one.")
    return found[0] if found else None


def _check_counts(path: Path, counts: dict[str, int], edition: Edition) -> None:
    """A file cut between two records shows only in its count. Subsets made to scale pass."""
    full = dict.fromkeys(edition.train, 50_000 // len(edition.train)) | {edition.test: 10_000}
    if not any(counts[name] == full[name] for name in full):
        full = dict.fromkeys(edition.train, max(counts[name] for name in edition.train))
    for name, expected in full.items():
        if counts[name] < expected:
            raise UserError(
                f"{name} in {path} is truncated: it has {counts[name]:,} of {expected:,} images. "
                + _AGAIN
            )


def list_cifar(path: Path) -> Listing:
    files = _read_files(path)
    edition = max(_EDITIONS, key=lambda e: sum(name in files for name in e.files) / len(e.files))
    if missing := [name for name in edition.files if name not in files]:
        raise UserError(f"{path} lacks {', '.join(missing)}. {_AGAIN}")

    name = edition.meta
    try:
        classes, groups = _names(files, edition)
        batches = {}
        group_of: dict[str, str] = {}
        for name in (*edition.train, edition.test):
            batch = batches[name] = _records(files[name], edition, len(classes))
            if groups:
                pairs = set(zip(batch.labels.tolist(), batch.coarse_labels.tolist(), strict=True))
                group_of |= {classes[fine]: groups[coarse] for fine, coarse in sorted(pairs)}
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{name} in {path} is truncated or damaged: {error}. {_AGAIN}") from error

    _check_counts(path, {name: len(batch.labels) for name, batch in batches.items()}, edition)

    samples = [
        Sample(f"{name}#{row}", classes[label], TEST if name == edition.test else TRAIN)
        for name, batch in batches.items()
        for row, label in enumerate(batch.labels.tolist())
    ]
    pixels = np.empty((len(samples), 32, 32, 3), np.uint8)
    for channel in range(3):  # several times faster than interleaving them in one call
        planes = [batch.images[..., channel] for batch in batches.values()]
        np.concatenate(planes, out=pixels[..., channel])
    return array_listing(samples, pixels, classes, group_of)
