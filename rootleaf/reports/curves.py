"""The charts that a run's logs give."""

import re
from collections.abc import Sequence
from typing import Any

from rootleaf.input_pipeline.listing import TEST, VALIDATION
from rootleaf.reports.plots import COLOURS, Chart, Line, chart, series

Points = Sequence[dict[str, Any]]

_NORM = "gradient_norm/"


def held_out_split(points: Points) -> str:
    return VALIDATION if any(f"{VALIDATION}_top1" in point for point in points) else TEST


def _input_first(layer: str) -> list[Any]:
    """A log has its layers by name. This is near enough their order in every network."""
    stem, dense = "stem" in layer, any(word in layer for word in ("dense", "head", "mix"))
    numbered = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", layer)]
    return [not stem, dense, "mix" not in layer, numbered]


def _gradient_chart(points: Points) -> Chart | None:
    logged = [point for point in points if any(key.startswith(_NORM) for key in point)]
    lines = []
    for point, colour in zip(logged[:1] + logged[1:][-1:], COLOURS, strict=False):
        layers = sorted((key for key in point if key.startswith(_NORM)), key=_input_first)
        norms = [point[layer] for layer in layers]
        lines.append(Line(f"step {point['step']:,}", range(1, len(norms) + 1), norms, colour))
    return chart("Gradient norm", lines, "layer, from the input", y="log")


def training_charts(points: Points) -> list[Chart | None]:
    split = held_out_split(points)
    running = series(points, f"{split}_top1_before_reestimation")
    return [
        chart(
            "Loss",
            [
                Line("training", *series(points, "loss")),
                Line(split, *series(points, f"{split}_loss"), COLOURS[1]),
            ],
        ),
        chart(
            "Accuracy",
            [
                Line("training", *series(points, "train_accuracy")),
                Line(split, *series(points, f"{split}_top1"), COLOURS[1]),
                Line("with running averages", *running, COLOURS[1], dashed=True),
            ],
            y="percent",
        ),
        chart("Learning rate", [Line("", *series(points, "learning_rate"))]),
        _gradient_chart(points),
    ]


def leaf_errors(points: Points) -> tuple[list[float], list[float]]:
    """Return a leaf's top-1 error by epoch: held out, or else in training."""
    epochs, right = series(points, f"{held_out_split(points)}_top1")
    if not epochs:
        epochs, right = series(points, "train_accuracy")
    return epochs, [1 - share for share in right]
