"""Ranked predictions for files and folders."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.inference.model import Model, Prediction
from rootleaf.input_pipeline.manifest_table import mentions_image
from rootleaf.input_pipeline.walking import walk

HEADER = ("path", "rank", "label", "probability", "level")

Row = tuple[str, int, str, float, str]


def check_not_labels(output: Path) -> None:
    """A manifest looks much like our output, but cannot be made again."""
    start = output.read_bytes().replace(b"\0", b"").decode("latin1") if output.exists() else ""
    if mentions_image(start) and not start.startswith(",".join(HEADER[:4])):
        raise UserError(f"{output} lists images, but not our predictions. Give another name.")


def find_images(paths: Sequence[str]) -> list[Path]:
    images: list[Path] = []
    for path in (Path(text).expanduser() for text in paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give image files, or folders of them.")
        if path.is_dir():
            tree, unusable = walk(path)
            images += tree.all_images()
            for file, reason in unusable:
                console.warn(f"Skipped {file}: {reason}")
        else:
            images.append(path)
    if not images:
        raise UserError(f"There are no images in {', '.join(paths)}.")
    return images


def ranked(
    model: Model, images: list[Path], ranker: Callable[[np.ndarray], list[list[Prediction]]]
) -> Iterator[Row]:
    """Return each usable image's likeliest classes. It is an error if there is no such image."""

    def rows() -> Iterator[Row]:
        with console.progress("Predicting", len(images), "images") as advance:
            for path, outcome in zip(images, model.attempts([*images], ranker), strict=True):
                advance(1)
                if isinstance(outcome, str):
                    console.warn(f"Skipped {path}: {outcome}")
                    continue
                for rank, (label, probability, level) in enumerate(outcome, 1):
                    yield str(path), rank, label, float(f"{probability:.7g}"), level

    remaining = rows()
    first = next(remaining, None)
    if first is None:
        raise UserError("None of the files is a usable image.")
    return itertools.chain([first], remaining)
