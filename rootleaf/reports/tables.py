"""Plain-text tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from rootleaf.console import printable

if TYPE_CHECKING:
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
    top5 = "" if evaluation.top5 is None else f", top-5 {evaluation.top5:.2%}"
    return (
        f"{table([['class', 'precision', 'recall', 'F1', 'images'], *rows])}\n{note}\n"
        f"{evaluation.split}: {evaluation.count:,} images, top-1 {evaluation.top1:.2%}{top5}, "
        f"loss {evaluation.loss:.4f}"
    )
