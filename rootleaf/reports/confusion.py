"""Which classes are taken for which, and whether confidence can be trusted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LARGEST_MATRIX = 50
_PAIRS = 15
_BINS = 10


class Pair(NamedTuple):
    true: str
    predicted: str
    images: int
    share: float  # of the true class's images


class Confusion(NamedTuple):
    names: Sequence[str]
    matrix: list[list[int]] | None  # a row for each true class; None if it would be too large
    pairs: list[Pair]


def confusion(names: Sequence[str], true: np.ndarray, predicted: np.ndarray) -> Confusion:
    size = len(names)
    cells, counts = np.unique(true.astype(np.int64) * size + predicted, return_counts=True)
    rows, columns = np.divmod(cells, size)
    matrix = None
    if size <= LARGEST_MATRIX:
        matrix = np.zeros((size, size), int)
        matrix[rows, columns] = counts
    totals, wrong = np.bincount(true), np.flatnonzero(rows != columns)
    pairs = [
        Pair(names[rows[i]], names[columns[i]], int(counts[i]), counts[i] / totals[rows[i]])
        for i in wrong[np.argsort(-counts[wrong], kind="stable")[:_PAIRS]]
    ]
    return Confusion(names, None if matrix is None else matrix.tolist(), pairs)


class Calibration(NamedTuple):
    confidence: list[float]  # the mean in each bin that has images
    accuracy: list[float]
    expected_error: float  # the mean gap between the two, over images


def calibration(confidence: np.ndarray, right: np.ndarray) -> Calibration:
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    counts, claimed, earned = (np.bincount(bins, weights) for weights in (None, confidence, right))
    used = counts > 0
    return Calibration(
        (claimed[used] / counts[used]).tolist(),
        (earned[used] / counts[used]).tolist(),
        float(np.abs(claimed - earned).sum() / len(bins)),
    )
