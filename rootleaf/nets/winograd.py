"""A 3x3 convolution's kernel gradient by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

It needs a quarter of the multiplications. The image is taken in strips that fit a CPU's cache,
which also keeps the transformed copies, 2.25 times the input, out of the peak memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TILE = 4
_TILES_PER_STRIP = 400


def _transforms() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the 2-D transforms of input [36, 36], output gradient [36, 16] and kernel [9, 36].

    They are Toom-Cook's: evaluate at five points and infinity, multiply, and interpolate.
    """

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander([0.0, 1, -1, 2, -2], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def both_axes(matrix: np.ndarray) -> np.ndarray:
        return np.kron(matrix, matrix).astype(np.float32)

    interpolation = np.linalg.inv(evaluation(6)).T
    return both_axes(interpolation), both_axes(evaluation(_TILE)), both_axes(evaluation(3).T)


_INPUT, _OUTPUT, _KERNEL = _transforms()


def suits(x: jax.Array, kernel: jax.Array) -> bool:
    """Whether this beats the direct gradient: thin layers and tiny maps do not repay it."""
    images, height, width, channels = x.shape
    return (
        kernel.shape[:2] == (3, 3)
        and x.dtype == jnp.float32
        and height % _TILE == width % _TILE == 0
        and channels >= 64
        and images * height * width >= 64 * _TILE**2
    )


def _largest_divisor(number: int, limit: int) -> int:
    return max(d for d in range(1, max(limit, 1) + 1) if number % d == 0)


def kernel_gradient(x: jax.Array, grad: jax.Array) -> jax.Array:
    """Return the HWIO gradient of a stride-1 convolution with one pixel of padding."""
    images, height, width, channels = x.shape
    features = grad.shape[-1]
    down, across = height // _TILE, width // _TILE
    rows = _TILE * _largest_divisor(down, _TILES_PER_STRIP // across)
    group = _largest_divisor(images, _TILES_PER_STRIP // (down * across))
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))

    def add_strip(index: jax.Array, total: jax.Array) -> jax.Array:
        strips = height // rows
        corner = (index // strips * group, index % strips * rows, 0, 0)
        strip = lax.dynamic_slice(padded, corner, (group, rows + 2, width + 2, channels))
        tiles = jnp.stack(
            [
                strip[:, i : i + rows - 3 : _TILE, j : j + width - 3 : _TILE]
                for i in range(6)
                for j in range(6)
            ]
        )
        grads = lax.dynamic_slice(grad, corner, (group, rows, width, features))
        grads = grads.reshape(-1, _TILE, across, _TILE, features).transpose(1, 3, 0, 2, 4)
        return total + jnp.einsum(
            "ktc,ktf->kcf",
            (_INPUT @ tiles.reshape(36, -1)).reshape(36, -1, channels),
            (_OUTPUT @ grads.reshape(16, -1)).reshape(36, -1, features),
        )

    count = images // group * (height // rows)
    total = lax.fori_loop(0, count, add_strip, jnp.zeros((36, channels, features), x.dtype))
    return (_KERNEL @ total.reshape(36, -1)).reshape(3, 3, channels, features)
