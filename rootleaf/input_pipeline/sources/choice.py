"""Telling what kind of source `--data` names."""

import os
from pathlib import Path

import numpy as np

from rootleaf.errors import UserError, some, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.listing import Listing, Options, Sample, array_listing
from rootleaf.input_pipeline.names import TABLE_SUFFIXES, split_named
from rootleaf.input_pipeline.sources import cifar
from rootleaf.input_pipeline.sources.arrays import Arrays, list_arrays, list_npz
from rootleaf.input_pipeline.sources.folders import list_folder
from rootleaf.input_pipeline.sources.manifest import list_tables

Source = PathLike | Arrays

DIGITS = "sklearn:digits"
ARRAYS = "arrays in memory"  # what a run records in place of a path

_ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar", ".zip", ".bz2", ".xz")


def _is_named(source: str) -> bool:
    return source.startswith("tfds:") or source in (DIGITS, ARRAYS)


def absolute_source(source: Source) -> str:
    """Return the text that stands for `source`, in a form that works from any folder."""
    if not isinstance(source, str | os.PathLike):
        return ARRAYS
    return str(source if _is_named(str(source)) else Path(source).expanduser().absolute())


def check_exists(source: str, flag: str = "--data") -> None:
    path = Path(source)
    if not _is_named(source) and not path.exists():
        beside = [entry.name for entry in path.parent.glob("*")]
        raise UserError(
            f"The data source {path} does not exist.{suggestion(path.name, beside)} {flag} takes "
            "an image folder, a table, an .npz file, CIFAR's folder or archive, or tfds:NAME."
        )


def _list_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = [Sample(f"digits#{i}", str(label)) for i, label in enumerate(digits.target)]
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return array_listing(samples, pixels, [str(name) for name in digits.target_names], {})


def _list_table(path: Path, options: Options) -> Listing:
    listing = list_tables([path], path.parent, options)
    beside = [f.name for f in path.parent.glob(f"*{path.suffix}") if split_named(f.stem)]
    if path.name in beside and (others := sorted(set(beside) - {path.name})):
        listing.reading += f"Not read: {some(others, 3)}; for every split, give the folder."
    return listing


def list_source(source: Source, options: Options) -> Listing:
    if not isinstance(source, str | os.PathLike):
        return list_arrays(source)
    source = absolute_source(source)
    if source == ARRAYS:
        raise UserError(
            "This run was trained on arrays in memory, which it does not store. Give them again: "
            "data=(images, labels) from Python, or --data=FILE.npz."
        )
    if source == DIGITS:
        return _list_digits()
    if source.startswith("tfds:"):
        from rootleaf.input_pipeline.sources.tfds_source import list_tfds

        return list_tfds(source.removeprefix("tfds:"))

    check_exists(source)
    path = Path(source)
    suffix = path.suffix.lower()
    if path.is_dir():
        cifar_folder = cifar.find_folder(path)
        return cifar.list_cifar(cifar_folder) if cifar_folder else list_folder(path, options)
    if suffix in _ARCHIVE_SUFFIXES:
        return cifar.list_cifar(path)
    if suffix in TABLE_SUFFIXES:
        return _list_table(path, options)
    if suffix == ".npz":
        return list_npz(path)
    raise UserError(
        f"{path} is not a data source. For images or CIFAR's files, pass their folder. "
        "Save a spreadsheet as CSV or .xlsx, and arrays with numpy.savez."
    )
