"""Layers that the networks share."""

import zlib
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rootleaf.nets.convolution import convolve
from rootleaf.nets.initializers import glorot_uniform


class Conv(nn.Module):
    """A square convolution with the parameters of `nn.Conv`."""

    features: int
    size: int = 3
    stride: int = 1
    padding: int | None = None  # on each side; None is Keras's "same", which can be uneven
    use_bias: bool = True
    kernel_init: Callable[..., jax.Array] = glorot_uniform

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        window = (self.size, self.size)
        kernel = self.param("kernel", self.kernel_init, (*window, x.shape[-1], self.features))
        if self.padding is None:
            same = lax.padtype_to_pads(x.shape[1:3], window, (self.stride,) * 2, "SAME")
            padding = tuple((int(before), int(after)) for before, after in same)
        else:
            padding = ((self.padding, self.padding),) * 2
        y = convolve(x, kernel.astype(x.dtype), self.stride, padding)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y


class Dropout(nn.Module):
    """Dropout with one key per image, so a mask does not depend on how a batch is divided."""

    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None) -> jax.Array:
        if not train or self.rate == 0:
            return x
        if keys is None:
            keys = jax.random.split(self.make_rng("dropout"), len(x))
        layer = zlib.crc32("/".join(self.path).encode())

        def draw(key: jax.Array) -> jax.Array:
            return jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - self.rate, (x[0].size,))

        return jnp.where(jax.vmap(draw)(keys).reshape(x.shape), x / (1 - self.rate), 0)


def max_pool(x: jax.Array) -> jax.Array:
    """2x2 max pooling. Its gradient is far cheaper than `nn.max_pool`'s, and is shared by ties."""
    images, height, width, channels = x.shape
    x = lax.slice(x, (0, 0, 0, 0), (images, height // 2 * 2, width // 2 * 2, channels))
    return x.reshape(images, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))


def average_pool_to(x: jax.Array, side: int) -> jax.Array:
    """Average a square map into `side` x `side` cells, as PyTorch's adaptive pooling does."""
    size = x.shape[1]
    cell, pixel = np.arange(side)[:, None], np.arange(size)
    inside = (pixel >= cell * size // side) & (pixel < -(-(cell + 1) * size // side))
    weights = jnp.asarray(inside / inside.sum(axis=1, keepdims=True), x.dtype)
    return jnp.tensordot(jnp.tensordot(x, weights, (1, 1)), weights, (1, 1)).transpose(0, 2, 3, 1)


def flatten(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], -1)
