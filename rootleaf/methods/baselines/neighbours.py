"""Nearest neighbours on raw pixels."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.neighbors import NearestNeighbors

from rootleaf.methods.baselines.problem import Outcome, Problem

_QUERIES, _TILE = 64, 128  # a tile of images stays in the cache while the queries pass over it


@jax.jit
def _l1_distances(tiles: jax.Array, queries: jax.Array) -> jax.Array:
    """XLA sums floats faster than integers, and up to 64 px these sums are exact in float32."""
    queries = queries.astype(jnp.float32)

    def of_tile(tile: jax.Array) -> jax.Array:
        tile = jax.lax.optimization_barrier(tile.astype(jnp.float32))
        return jnp.abs(queries[:, None] - tile).sum(-1)

    return jax.lax.map(of_tile, tiles).transpose(1, 0, 2).reshape(len(queries), -1)


def nearest(known: np.ndarray, queries: np.ndarray, k: int, norm: int) -> np.ndarray:
    """Return the `k` nearest rows, nearest first. scikit-learn's L1 is too slow for CIFAR."""
    if norm == 2:
        index = NearestNeighbors(n_neighbors=k, algorithm="brute").fit(known.astype(np.float32))
        return index.kneighbors(queries.astype(np.float32), return_distance=False)
    tiles = jnp.asarray(np.resize(known, (-(-len(known) // _TILE), _TILE, known.shape[1])))
    found = []
    for start in range(0, len(queries), _QUERIES):
        some = np.resize(queries[start : start + _QUERIES], (_QUERIES, known.shape[1]))
        found.append(jax.lax.top_k(-_l1_distances(tiles, some)[:, : len(known)], k)[1])
    return np.concatenate(found)[: len(queries)]


def knn(problem: Problem, k: int, norm: int) -> Outcome:
    """A tied vote goes to the class with the nearest image."""
    known, queries = (
        images.reshape(len(images), -1) for images in (problem.images, problem.scored)
    )
    votes = problem.labels[nearest(known, queries, min(k, len(known)), norm)]
    support = (votes[:, :, None] == votes[:, None]).sum(2)
    return Outcome(votes[np.arange(len(votes)), support.argmax(1)], {"k": k, "norm": f"L{norm}"})
