"""Layers that the networks share."""

import zlib
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rootleaf.nets.batch_norm import BatchNorm
from rootleaf.nets.cpu.convolution import convolve
from rootleaf.nets.initializers import glorot_uniform


class Conv(nn.Module):
    """A square convolution with the parameters of `nn.Conv`, and perhaps a `norm` after it."""

    features: int
    size: int = 3
    stride: int = 1
    padding: int | None = None  # on each side; None is Keras's "same", which can be uneven
    use_bias: bool = True
    kernel_init: Callable[..., jax.Array] = glorot_uniform

    @nn.compact
    def __call__(self, x: jax.Array, norm: BatchNorm | None = None) -> jax.Array:
        window = (self.size, self.size)
        kernel = self.param("kernel", self.kernel_init, (*window, x.shape[-1], self.features))
        if self.padding is None:
            same = lax.padtype_to_pads(x.shape[1:3], window, (self.stride,) * 2, "SAME")
            padding = tuple((int(before), int(after)) for before, after in same)
        else:
            padding = ((self.padding, self.padding),) * 2
        y = convolve(x, kernel.astype(x.dtype), self.stride, padding)
        if not self.use_bias:
            return norm(y) if norm else y
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return norm(y, bias) if norm else y + bias.astype(x.dtype)


def layer_keys(layer: nn.Module, keys: jax.Array | None, images: int) -> jax.Array:
    """Return a layer's own key for each image, so its draws ignore how a batch is divided."""
    if keys is None:
        keys = jax.random.split(layer.make_rng("dropout"), images)
    number = zlib.crc32("/".join(layer.path).encode())
    return jax.vmap(lambda key: jax.random.fold_in(key, number))(keys)


class Dropout(nn.Module):
    """Dropout with one key per image."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None) -> jax.Array:
        if not train or self.rate == 0:
            return x
        draw = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.rate, (x[0].size,)))
        kept = draw(layer_keys(self, keys, len(x))).reshape(x.shape)
        return jnp.where(kept, x / (1 - self.rate), 0)


def dense_layers(
    x: jax.Array,
    widths: Sequence[int],
    dropout: float,
    kernel_init: Callable[..., jax.Array],
    train: bool,
    keys: jax.Array | None,
) -> jax.Array:
    """Add dense1, dense2, ... to the calling module, each with ReLU and dropout."""
    for i, width in enumerate(widths, 1):
        x = nn.Dense(width, dtype=x.dtype, kernel_init=kernel_init, name=f"dense{i}")(x)
        x = Dropout(dropout, name=f"dense{i}_dropout")(nn.relu(x), train=train, keys=keys)
    return x


def blocks(x: jax.Array) -> jax.Array:
    """Return [images, rows, 2, columns, 2, channels], without an odd last row or column."""
    images, height, width, channels = x.shape
    x = lax.slice(x, (0, 0, 0, 0), (images, height // 2 * 2, width // 2 * 2, channels))
    return x.reshape(images, height // 2, 2, width // 2, 2, channels)


def max_pool(x: jax.Array) -> jax.Array:
    """2x2 max pooling. Its gradient is far cheaper than `nn.max_pool`'s, and is shared by ties."""
    return blocks(x).max(axis=(2, 4))


def centre_crop(x: jax.Array, side: int) -> jax.Array:
    """Keep the middle of square images that are larger than `side`. A side of 0 keeps all."""
    if not 0 < side < x.shape[1]:
        return x
    start = (x.shape[1] - side) // 2
    return lax.slice(x, (0, start, start, 0), (x.shape[0], start + side, start + side, x.shape[3]))


def mix_pixels(x: jax.Array, weights: np.ndarray) -> jax.Array:
    """Apply the matrix `weights`, [new side, old side], down and across a square map."""
    matrix = jnp.asarray(weights, x.dtype)
    return jnp.tensordot(jnp.tensordot(x, matrix, (1, 1)), matrix, (1, 1)).transpose(0, 2, 3, 1)


def average_pool_to(x: jax.Array, side: int) -> jax.Array:
    """Average a square map into `side` x `side` cells, as PyTorch's adaptive pooling does."""
    size = x.shape[1]
    cell, pixel = np.arange(side)[:, None], np.arange(size)
    inside = (pixel >= cell * size // side) & (pixel < -(-(cell + 1) * size // side))
    return mix_pixels(x, inside / inside.sum(axis=1, keepdims=True))


def flatten(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], -1)
