"""3x3 convolution at stride 1 with one pixel of padding, by Winograd's F(4x4, 3x3).

It needs a quarter of the multiplications (Lavin and Gray, 2016). The images are taken in strips
that fit a CPU's cache, which also keeps the transformed copies, 2.25 times the input, out of the
peak memory. Each barrier stops XLA from fusing two passes into one that it cannot vectorise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TILE = 4
_STRIP_TILES, _STRIP_VALUES = 800, 51_200  # at least; the second is tiles times channels
_MOST_WASTE = 1.6  # from rounding the sides up to whole tiles


def _evaluation(terms: int) -> np.ndarray:
    """Toom-Cook's first step: a polynomial's values at five points and infinity."""
    finite = np.vander([0.0, 1, -1, 2, -2], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(6)).T.astype(np.float32)
_OUTPUT = _evaluation(_TILE).astype(np.float32)
_KERNEL = _evaluation(3).astype(np.float32)


def _tiles_along(side: int) -> int:
    return -(-side // _TILE)


def suits(x: jax.Array, kernel: jax.Array, least_channels: int) -> bool:
    """Thin layers and tiny maps do not repay the transforms, and bfloat16 is too coarse."""
    images, height, width, _ = x.shape
    tiles = _tiles_along(height) * _tiles_along(width)
    return (
        x.dtype == jnp.float32
        and min(kernel.shape[2:]) >= least_channels
        and images * tiles >= 128
        and tiles * _TILE**2 <= _MOST_WASTE * height * width
    )


class _Strips(NamedTuple):
    images: int  # in one strip
    rows: int
    per_image: int
    total: int

    def corner(self, index: jax.Array) -> tuple[jax.Array | int, ...]:
        return index // self.per_image * self.images, index % self.per_image * self.rows, 0, 0

    def take(self, x: jax.Array, index: jax.Array, border: int) -> jax.Array:
        shape = (self.images, self.rows + 2 * border, *x.shape[2:])
        strip = lax.dynamic_slice(x, self.corner(index), shape, allow_negative_indices=False)
        return lax.optimization_barrier(strip)


def _strips(x: jax.Array) -> _Strips:
    def largest_divisor(number: int, limit: int) -> int:
        return max(d for d in range(1, max(limit, 1) + 1) if number % d == 0)

    down, across = map(_tiles_along, x.shape[1:3])
    tiles = max(_STRIP_TILES, _STRIP_VALUES // x.shape[3])
    images = largest_divisor(len(x), tiles // (down * across))
    rows = largest_divisor(down, tiles // across)
    return _Strips(images, rows * _TILE, down // rows, len(x) // images * (down // rows))


def _padded(x: jax.Array, border: int) -> jax.Array:
    edges = [(border, border + -side % _TILE) for side in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *edges, (0, 0)])


def _mixed(matrix: np.ndarray, parts: Sequence[jax.Array], axis: int) -> jax.Array:
    """Return `matrix @ parts` along a new `axis`, as one loop: stacking would copy them twice."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    terms = [
        w.reshape(shape) * jnp.expand_dims(p, axis) for w, p in zip(matrix.T, parts, strict=True)
    ]
    return lax.optimization_barrier(sum(terms[1:], terms[0]))


def _on_both_axes(matrix: np.ndarray, kernel: jax.Array) -> jax.Array:
    return _mixed(matrix, jnp.unstack(_mixed(matrix, jnp.unstack(kernel), 0), axis=1), 1)


def _transformed(matrix: np.ndarray, strip: jax.Array) -> jax.Array:
    """Apply `matrix` down and across each tile, and return [36, tiles, channels]."""
    size = matrix.shape[1]

    def members(x: jax.Array, axis: int) -> list[jax.Array]:
        span = x.shape[axis] - size + 1
        return [lax.slice_in_dim(x, i, i + span, _TILE, axis) for i in range(size)]

    down = _mixed(matrix, members(strip, 1), 0)
    return _mixed(matrix, members(down, 3), 1).reshape(36, -1, strip.shape[-1])


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    strips, padded, features = _strips(x), _padded(x, 1), kernel.shape[-1]
    images, height, width = len(x), padded.shape[1] - 2, padded.shape[2] - 2
    kernel = _on_both_axes(_KERNEL, kernel).reshape(36, -1, features)

    def fill(index: jax.Array, result: jax.Array) -> jax.Array:
        products = _transformed(_INPUT, strips.take(padded, index, 1)) @ kernel
        products = products.reshape(6, 6, -1, width // _TILE, features)
        across = _mixed(_OUTPUT.T, jnp.unstack(products, axis=1), 3)
        strip = _mixed(_OUTPUT.T, jnp.unstack(across), 1).reshape(-1, strips.rows, width, features)
        corner = strips.corner(index)
        return lax.dynamic_update_slice(result, strip, corner, allow_negative_indices=False)

    result = lax.fori_loop(0, strips.total, fill, jnp.zeros((images, height, width, features)))
    return result[:, : x.shape[1], : x.shape[2]]


def kernel_gradient(x: jax.Array, grad: jax.Array) -> jax.Array:
    strips, x, grad = _strips(x), _padded(x, 1), _padded(grad, 0)
    widths = x.shape[-1], grad.shape[-1]

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + jnp.einsum(
            "ktc,ktf->kcf",
            _transformed(_INPUT, strips.take(x, index, 1)),
            _transformed(_OUTPUT, strips.take(grad, index, 0)),
        )

    total = lax.fori_loop(0, strips.total, add, jnp.zeros((36, *widths)))
    return _on_both_axes(_KERNEL.T, total.reshape(6, 6, *widths))
