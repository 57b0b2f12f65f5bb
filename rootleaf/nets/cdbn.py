"""A convolutional deep belief network (Lee et al., 2009), frozen under a perceptron.

This is the upward pass. `rootleaf.pretrain` has the rest of the model, and learns its filters.
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import FROZEN, Backbone, Features, FirstLayer
from rootleaf.nets.initializers import he_normal
from rootleaf.nets.layers import Conv, blocks, dense_layers, flatten, mix_pixels

_BLUR_PIXELS = 2.0
_FAINTEST_VARIANCE = 1e-3


def whiten(images: jax.Array) -> jax.Array:
    """Take away each pixel's local mean, and bring each square image to unit variance.

    Lee whitens too. On plain pixels a CRBM spends its filters on patches of flat colour.
    """
    offsets = np.arange(images.shape[1]) - np.arange(images.shape[1])[:, None]
    weights = np.exp(-0.5 * (offsets / _BLUR_PIXELS) ** 2) * (abs(offsets) <= 2 * _BLUR_PIXELS)
    detail = images - mix_pixels(images, weights / weights.sum(axis=1, keepdims=True))
    variance = jnp.mean(detail * detail, axis=(1, 2, 3), keepdims=True)
    return detail / jnp.sqrt(variance + _FAINTEST_VARIANCE)


def hidden_probabilities(inputs: jax.Array) -> jax.Array:
    """Probabilistic max pooling: in each 2x2 block one unit is on, or none.

    The result is [images, rows, 2, columns, 2, maps]. An odd last row or column is left out.
    """
    inputs = blocks(inputs)
    top = jnp.maximum(inputs.max(axis=(2, 4), keepdims=True), 0)
    on = jnp.exp(inputs - top)
    return on / (jnp.exp(-top) + on.sum(axis=(2, 4), keepdims=True))


def pool_probabilities(inputs: jax.Array) -> jax.Array:
    return hidden_probabilities(inputs).sum(axis=(2, 4))


class _Stack(nn.Module):
    layers: tuple[FirstLayer, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = pool_probabilities(Conv(*layer[1:], name=layer.path[-1])(x))
        return x


class Cdbn(Backbone):
    widths: tuple[int, ...] = (64, 128)  # one or two layers, shaped as in Katole's leaf
    size: int = 7  # of the first filters
    stride: int = 2
    dense_widths: tuple[int, ...] = (512,)
    dropout: float = 0.5

    smallest_image: ClassVar[int] = 16

    def __post_init__(self) -> None:
        if len(self.widths) not in (1, 2):
            raise UserError(f"A CDBN's widths are {self.widths}, but must be one or two values.")
        super().__post_init__()

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        first = FirstLayer((FROZEN, "conv1"), self.widths[0], self.size, self.stride)
        return first, *(FirstLayer((FROZEN, "conv2"), width) for width in self.widths[1:])

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        maps = self.perturb(
            "feature_map", lax.stop_gradient(_Stack(self.first_layers, name=FROZEN)(whiten(x)))
        )
        # Ours: sparse probabilities are too faint to train on until they are standardised.
        x = self.norm(1e-5, train=train)(name="norm")(maps)
        hidden = dense_layers(flatten(x), self.dense_widths, self.dropout, he_normal, train, keys)
        return Features(hidden, maps)
