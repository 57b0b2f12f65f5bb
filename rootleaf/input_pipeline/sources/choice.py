"""Telling what kind of source `--data` names."""

from pathlib import Path

import numpy as np

from rootleaf.errors import UserError, suggestion
from rootleaf.files import PathLike
from rootleaf.input_pipeline.listing import Listing, Sample, array_listing
from rootleaf.input_pipeline.sources import cifar
from rootleaf.input_pipeline.sources.folders import list_folder
from rootleaf.input_pipeline.sources.manifest import list_manifest

DIGITS = "sklearn:digits"

_ARCHIVE_SUFFIXES = (".gz", ".tgz", ".tar", ".zip", ".bz2", ".xz")
_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")


def _is_named(source: str) -> bool:
    return source.startswith("tfds:") or source == DIGITS


def absolute_source(source: PathLike) -> str:
    """Return `source` in a form that works from any folder."""
    return str(source if _is_named(str(source)) else Path(source).expanduser().absolute())


def check_exists(source: str, flag: str = "--data") -> None:
    path = Path(source)
    if not _is_named(source) and not path.exists():
        beside = [entry.name for entry in path.parent.glob("*")]
        raise UserError(
            f"The data source {path} does not exist.{suggestion(path.name, beside)} "
            f"{flag} takes an image folder, a CSV manifest, CIFAR's folder or archive or tfds:NAME."
        )


def _list_digits() -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = [Sample(f"digits#{i}", str(label)) for i, label in enumerate(digits.target)]
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return array_listing(samples, pixels, [str(name) for name in digits.target_names], {})


def list_source(source: PathLike, levels: int, known_classes: list[str] | None = None) -> Listing:
    source = absolute_source(source)
    if source == DIGITS:
        return _list_digits()
    if source.startswith("tfds:"):
        from rootleaf.input_pipeline.sources.tfds_source import list_tfds

        return list_tfds(source.removeprefix("tfds:"))

    path = Path(source)
    check_exists(source)
    if path.is_dir():
        cifar_folder = cifar.find_folder(path)
        if cifar_folder:
            return cifar.list_cifar(cifar_folder)
        return list_folder(path, levels, known_classes)
    if path.suffix.lower() in _ARCHIVE_SUFFIXES:
        return cifar.list_cifar(path)
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return list_manifest(path, levels)
    raise UserError(
        f"{path} is not a data source. For images or CIFAR's files, pass their folder. "
        "Save a spreadsheet as CSV."
    )
