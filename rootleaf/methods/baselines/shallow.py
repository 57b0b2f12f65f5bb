"""McDonnell and Vladusich's shallow network (2015), as far as we could reconstruct it.

Fixed filters, a random hidden layer, and an output layer found by least squares.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from rootleaf.methods.baselines.problem import Outcome, Problem
from rootleaf.nets.cpu.convolution import convolve
from rootleaf.nets.layers import flatten, mix_pixels

_FILTERS, _FILTER_SIZE, _POOL_STRIDE = 96, 7, 3
_PATCHES = 50_000
_WIDTH = 12_000  # the published figure took about 40,000, which needs 13 GB
_BATCH = 2000


def _filters(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Whitened training patches of unit norm, in place of the original's OverFeat filters."""
    windows = np.lib.stride_tricks.sliding_window_view(images, (_FILTER_SIZE,) * 2, (1, 2))
    places = tuple(rng.integers(size, size=_PATCHES) for size in windows.shape[:3])
    patches = windows[places].transpose(0, 2, 3, 1).reshape(_PATCHES, -1) / 255
    patches -= patches.mean(0)
    variances, axes = np.linalg.eigh(patches.T @ patches / _PATCHES)
    # Whitening both the patch and the image that it meets is whitening the filter twice.
    filters = patches[:_FILTERS] @ (axes / (variances + 0.01)) @ axes.T
    filters /= np.linalg.norm(filters, axis=1, keepdims=True) + 1e-12
    return filters.T.reshape(_FILTER_SIZE, _FILTER_SIZE, 3, _FILTERS).astype(np.float32)


@jax.jit
def _pooled(images: jax.Array, filters: jax.Array) -> jax.Array:
    energy = convolve(images / 255 - 0.5, filters, 1, ((0, 0), (0, 0))) ** 2
    pixel = np.arange(energy.shape[1])
    starts = np.arange(0, max(len(pixel) - _FILTER_SIZE, 0) + 1, _POOL_STRIDE)[:, None]
    inside = (pixel >= starts) & (pixel < starts + _FILTER_SIZE)
    return flatten(jnp.sqrt(mix_pixels(energy, inside / inside.sum(1, keepdims=True))))


def _features(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    return np.concatenate(
        [_pooled(images[i : i + 100], filters) for i in range(0, len(images), 100)]
    )


def _hidden_weights(x: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row is the difference of two training images from different classes."""
    width = min(_WIDTH, 2 * len(x))
    a, b = rng.integers(len(x), size=(2, 20 * width))
    chosen = np.flatnonzero(labels[a] != labels[b])[:width]
    rows = x[a[chosen]] - x[b[chosen]]
    rows -= rows.mean(1, keepdims=True)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12)


def _activations(x: np.ndarray, hidden: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(x), _BATCH):
        yield np.square(x[start : start + _BATCH] @ hidden.T, dtype=np.float64)


class Ridge:
    """Least squares from batches, with the sums in float64."""

    def __init__(self, width: int, classes: int) -> None:
        self._gram = np.zeros((width, width), order="F")  # its upper triangle
        self._sums = np.zeros((width, classes))

    def add(self, activations: np.ndarray, labels: np.ndarray) -> None:
        self._gram = linalg.blas.dsyrk(1.0, activations.T, 1.0, self._gram, overwrite_c=True)
        self._sums += activations.T @ (labels[:, None] == np.arange(self._sums.shape[1]))

    def solve(self, penalty: float) -> np.ndarray:
        """`penalty` is a share of the mean diagonal, so that one range suits any data."""
        matrix = self._gram.copy(order="F")
        matrix[np.diag_indices_from(matrix)] += penalty * (matrix.diagonal().mean() or 1)
        factor = linalg.cho_factor(matrix, overwrite_a=True, check_finite=False)
        return linalg.cho_solve(factor, self._sums, check_finite=False)


def shallow(problem: Problem) -> Outcome:
    rng, labels, cut = np.random.default_rng(0), problem.labels, problem.cut
    filters = _filters(problem.images, rng)
    x, scored = _features(problem.images, filters), _features(problem.scored, filters)
    hidden = _hidden_weights(x[:cut], labels[:cut], rng)
    ridge = Ridge(len(hidden), labels.max() + 1)

    def learn(start: int, stop: int) -> None:
        for i, batch in enumerate(_activations(x[start:stop], hidden)):
            ridge.add(batch, labels[start + i * _BATCH :][: len(batch)])

    def predict(rows: np.ndarray, penalty: float) -> np.ndarray:
        weights = ridge.solve(penalty)
        return np.concatenate([(a @ weights).argmax(1) for a in _activations(rows, hidden)])

    learn(0, cut)
    penalty = problem.best((1.0, 0.1, 0.01, 0.001), lambda penalty: predict(x[cut:], penalty))
    learn(cut, len(x))
    return Outcome(predict(scored, penalty), {"width": len(hidden), "penalty": penalty})
