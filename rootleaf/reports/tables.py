"""Plain-text tables."""

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from rootleaf.console import printable

if TYPE_CHECKING:
    from rootleaf.methods.baselines.running import Score
    from rootleaf.training.evaluation import Evaluation

_MOST_CLASSES = 100


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows`: the first column to the left, and the others to the right."""
    rows = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def aligned(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column else cell + padding

    return "\n".join("  ".join(aligned(*item) for item in enumerate(row)) for row in rows)


def groups_table(group_names: Sequence[str]) -> str:
    """Count the classes in each group, numbered as its leaf will be."""
    sizes = sorted(collections.Counter(group_names).items())
    rows = [[name, str(i), f"{size:,}"] for i, (name, size) in enumerate(sizes, 1)]
    counts = [size for _, size in sizes]
    return (
        f"{table([['group', 'leaf', 'classes'], *rows])}\n\n"
        f"{len(group_names):,} classes in {len(sizes):,} groups of {min(counts)} to {max(counts)}"
    )


def _group_lines(evaluation: "Evaluation") -> str:
    def line(title: str, top1: float | None, top5: float | None) -> str:
        more = "" if top5 is None else f", top-5 {top5:.2%}"
        return "" if top1 is None else f"{title}: top-1 {top1:.2%}{more}\n"

    distance = evaluation.mistake_distance
    return (
        line("Groups", evaluation.group_top1, None)
        + line("Leaves, given the right group", evaluation.leaf_top1, evaluation.leaf_top5)
        + line("Routed to one leaf", evaluation.routed_top1, evaluation.routed_top5)
        + (f"Mistakes land {distance:.2f} edges away in the tree\n" if distance else "")
    )


def evaluation_table(evaluation: "Evaluation") -> str:
    scores, note = list(evaluation.per_class.items()), ""
    if len(scores) > _MOST_CLASSES:
        scored = (item for item in scores if item[1]["count"])
        scores = sorted(scored, key=lambda item: item[1]["f1"])[:20]
        note = "These classes have the lowest F1; eval.json has them all.\n"
    rows = [
        [name, *(f"{s[key]:.2%}" for key in ("precision", "recall", "f1")), f"{s['count']:,}"]
        for name, s in scores
    ]
    leaks = f", of which {evaluation.trained_on:,} were trained on" if evaluation.trained_on else ""
    top5 = "" if evaluation.top5 is None else f", top-5 {evaluation.top5:.2%}"
    return (
        f"{table([['class', 'precision', 'recall', 'F1', 'images'], *rows])}\n{note}\n"
        f"Scored on {printable(evaluation.data)}{leaks}\n{_group_lines(evaluation)}"
        f"{evaluation.split}: {evaluation.count:,} images, top-1 {evaluation.top1:.2%}{top5}, "
        f"loss {evaluation.loss:.4f}"
    )


def baselines_table(scores: dict[str, "Score"]) -> str:
    rows = [
        [
            name,
            f"{s.top1:.2%}",
            f"{s.seconds:,.0f}",
            ", ".join(f"{k}={v}" for k, v in s.settings.items()),
        ]
        for name, s in scores.items()
    ]
    _, split, images, _, _ = next(iter(scores.values()))
    header = ["method", "top-1", "seconds", "settings"]
    return f"{table([header, *rows])}\n\n{split}: {images:,} images"
