"""Line charts, as images for a page. Users' names go in the page's legend, never in a chart."""

import io
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

from rootleaf.reports.pages import data_uri

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a7a7a")

_MOST_POINTS = 400
_INK = "#7d8590"  # legible on a light page and on a dark one
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rootleaf",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.2,
    **dict.fromkeys(
        "axes.edgecolor axes.labelcolor xtick.color ytick.color grid.color".split(), _INK
    ),
}


class Line(NamedTuple):
    name: str  # empty for one that the legend leaves out
    x: Sequence[float]
    y: Sequence[float]
    colour: str = COLOURS[0]
    dashed: bool = False
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the lowest and highest values


class Chart(NamedTuple):
    title: str
    image: str
    legend: list[Line]


def series(points: Sequence[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
    """Return the epochs and values of `key` in a log."""
    found = [point for point in points if key in point]
    return [point["epoch"] for point in found], [point[key] for point in found]


def _thinned(values: Sequence[float]) -> list[float]:
    return [part.mean() for part in np.array_split(values, min(len(values), _MOST_POINTS))]


def chart(
    title: str, lines: Sequence[Line], x_label: str = "epoch", *, y: str = "linear"
) -> Chart | None:
    """`y` is linear, log or percent. With nothing to draw there is no chart."""
    lines = [line for line in lines if len(line.x)]
    if not lines:
        return None
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.6, 3))
        axes = figure.add_axes((0.16, 0.17, 0.8, 0.79), xlabel=x_label)
        for line in lines:
            x = _thinned(line.x)
            style = ":" if line.dashed else ".-" if len(x) < 25 else "-"
            axes.plot(x, _thinned(line.y), style, color=line.colour, linewidth=1.6)
            if line.band:
                low, high = map(_thinned, line.band)
                axes.fill_between(x, low, high, color=line.colour, alpha=0.2, linewidth=0)
        if y == "percent":
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        elif y == "log" and any(value > 0 for line in lines for value in line.y):
            axes.set_yscale("log")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=max(lines[0].x) > 2))
        stream = io.StringIO()
        figure.savefig(stream, format="svg", transparent=True, metadata={"Date": None})
    image = re.sub(r"\s+", " ", stream.getvalue()).encode()
    return Chart(title, data_uri(image, "svg+xml"), [line for line in lines if line.name])
