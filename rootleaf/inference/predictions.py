"""Ranked predictions for files and folders."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import replacing
from rootleaf.inference.model import Model, Prediction
from rootleaf.input_pipeline.sources.walking import HEAT_MAP_SUFFIX, walk

HEADER = ("path", "rank", "label", "probability", "level")

Row = tuple[str, int, str, float, str]


def check_not_labels(output: Path) -> None:
    """Replace only our own predictions. Any other file may be one that cannot be made again."""
    if not output.exists():
        return
    with output.open("rb") as file:
        first_line = file.readline(100)
    ours = [",".join(HEADER[:columns]).encode() for columns in (4, 5)]
    if first_line and first_line.strip() not in ours:
        raise UserError(f"{output} exists, but is not our predictions. Give another name.")


def find_images(paths: Sequence[str]) -> list[Path]:
    images: list[Path] = []
    for path in (Path(text).expanduser() for text in paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give image files, or folders of them.")
        if path.is_dir():
            tree, unusable = walk(path)
            images += [path / name for name in tree.all_images()]
            for file, reason in unusable:
                console.warn(f"Skipped {path / file}: {reason}")
        else:
            images.append(path)
    if not images:
        raise UserError(f"There are no images in {', '.join(paths)}.")
    return images


def ranked(
    model: Model,
    images: list[Path],
    ranker: Callable[[np.ndarray], list[list[Prediction]]],
    heat_maps: Path | None = None,
) -> Iterator[Row]:
    """Return each usable image's likeliest classes. It is an error if there is no such image.

    `heat_maps` is a folder for pictures of what speaks for each image's likeliest class.
    """
    numbers = {name: label for label, name in enumerate(model.classes)}

    def run(pixels: np.ndarray) -> Iterator[tuple[list[Prediction], Image.Image | None]]:
        answers, pictures = ranker(pixels), [None] * len(pixels)
        if not heat_maps:
            return zip(answers, pictures, strict=True)
        labels = [
            numbers[first.label]
            if first.level == "class"
            else model.networks.best(pixels[i : i + 1], 1, True)[0].item()
            for i, (first, *_) in enumerate(answers)
        ]
        return zip(answers, model.draw_heat_maps(pixels, labels), strict=True)

    def rows() -> Iterator[Row]:
        with console.progress("Predicting", len(images), "images") as advance:
            outcomes = zip(images, model.attempts([*images], run), strict=True)
            for number, (path, outcome) in enumerate(outcomes, 1):
                advance(1)
                if isinstance(outcome, str):
                    console.warn(f"Skipped {path}: {outcome}")
                    continue
                answer, picture = outcome
                if heat_maps and picture:  # numbered, since names repeat between folders
                    name = f"{number}-{path.stem[:50]}{HEAT_MAP_SUFFIX}"
                    with replacing(heat_maps / name) as scratch:
                        picture.save(scratch)
                for rank, (label, probability, level) in enumerate(answer, 1):
                    yield str(path), rank, label, float(f"{probability:.7g}"), level

    remaining = rows()
    first = next(remaining, None)
    if first is None:
        raise UserError("None of the files is a usable image.")
    return itertools.chain([first], remaining)
