"""One convolutional RBM with probabilistic max pooling, and its training by CD-1.

With I = corr(v, W) + b, the energy is -sum(h * I) plus a term in v alone: -c * sum(v) for binary
units, and sum((v - c)**2) / 2 for Gaussian ones of variance 1.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from rootleaf.nets.cdbn import hidden_probabilities, pool_probabilities
from rootleaf.nets.classifier import FirstLayer
from rootleaf.nets.cpu.convolution import convolve
from rootleaf.nets.layers import blocks
from rootleaf.training.step import TrainState

_INITIAL_STD = 0.01
_LARGEST_VARIANCE_RATIO, _RATE_CUT = 2.0, 0.9  # Katole's guard


class Weights(NamedTuple):
    kernel: Any  # HWIO
    bias: Any  # b, for each hidden map
    visible_bias: Any  # c, for each channel


class Descent(NamedTuple):
    velocity: Weights
    learning_rate: Any


class Penalties(NamedTuple):
    sparsity: float  # the wanted mean activation
    sparsity_gain: float
    l2: float


class Diagnostics(NamedTuple):
    reconstruction_error: Any  # the mean square
    activation: Any  # the mean over hidden units
    variance_ratio: Any
    learning_rate: Any


def draw_hidden(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """Turn on one unit of each block, or none."""
    images, rows, _, columns, _, maps = probabilities.shape
    point = jax.random.uniform(key, (images * rows * columns * maps,))
    point = point.reshape(images, rows, columns, maps)
    below, units = jnp.zeros_like(point), []
    for i, j in (0, 0), (0, 1), (1, 0), (1, 1):
        above = below + probabilities[:, :, i, :, j]
        units.append((below <= point) & (point < above))
        below = above
    pairs = jnp.stack(units[:2], axis=3), jnp.stack(units[2:], axis=3)
    return jnp.stack(pairs, axis=2).astype(probabilities.dtype)


@dataclasses.dataclass(frozen=True)
class Crbm:
    """Hidden values are in blocks: [images, rows, 2, columns, 2, maps]."""

    layer: FirstLayer
    gaussian: bool

    def initial_weights(self, key: jax.Array, channels: int) -> Weights:
        _, maps, size, _, _ = self.layer
        kernel = _INITIAL_STD * jax.random.normal(key, (size * size * channels * maps,))
        kernel = kernel.reshape(size, size, channels, maps)
        return Weights(kernel, jnp.zeros(maps), jnp.zeros(channels))

    @staticmethod
    def create_state(weights: Weights, learning_rate: float) -> TrainState:
        descent = Descent(jax.tree.map(jnp.zeros_like, weights), jnp.float32(learning_rate))
        return TrainState(jnp.zeros((), jnp.int32), weights, {}, descent, {})

    def correlate(self, visible: jax.Array, kernel: jax.Array) -> jax.Array:
        return convolve(visible, kernel, self.layer.stride, ((self.layer.padding,) * 2,) * 2)

    def _transposed(
        self, visible: jax.Array, kernel: jax.Array, hidden: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return U(h), which is the correlation's transpose, and the correlation of v with h."""
        return jax.vjp(lambda v, w: blocks(self.correlate(v, w)), visible, kernel)[1](hidden)

    def hidden_given(self, weights: Weights, visible: jax.Array) -> jax.Array:
        return hidden_probabilities(self.correlate(visible, weights.kernel) + weights.bias)

    def pooled(self, weights: Weights, visible: jax.Array) -> jax.Array:
        return pool_probabilities(self.correlate(visible, weights.kernel) + weights.bias)

    def visible_given(self, weights: Weights, hidden: jax.Array, like: jax.Array) -> jax.Array:
        """Return the mean of visible units with the shape of `like`."""
        down = self._transposed(like, weights.kernel, hidden)[0] + weights.visible_bias
        return down if self.gaussian else jax.nn.sigmoid(down)

    def statistics(self, weights: Weights, visible: jax.Array, hidden: jax.Array) -> Weights:
        """Return the gradient of -E, averaged over the images and the positions in a map."""
        positions = hidden.size // hidden.shape[-1]
        correlation = self._transposed(visible, weights.kernel, hidden)[1]
        return Weights(correlation / positions, hidden.mean(range(5)), visible.mean((0, 1, 2)))

    def step(
        self,
        state: TrainState,
        key: jax.Array,
        visible: jax.Array,
        momentum: Any,
        penalties: Penalties,
    ) -> tuple[TrainState, Diagnostics]:
        """Take one step of CD-1. Katole's positive phase uses the drawn hidden states."""
        weights, (velocity, rate) = state.params, state.opt_state
        probabilities = self.hidden_given(weights, visible)
        hidden = draw_hidden(key, probabilities)
        rebuilt = self.visible_given(weights, hidden, visible)
        gradient = optax.tree.sub(
            self.statistics(weights, visible, hidden),
            self.statistics(weights, rebuilt, self.hidden_given(weights, rebuilt)),
        )
        activations = probabilities.mean(range(5))
        gradient = gradient._replace(
            kernel=gradient.kernel - penalties.l2 * weights.kernel,
            bias=gradient.bias + penalties.sparsity_gain * (penalties.sparsity - activations),
        )
        velocity = jax.tree.map(lambda v, g: momentum * v + rate * g, velocity, gradient)

        # A blank batch has no variance to compare with, and must not wear the rate down.
        ratio = jnp.where(visible.var() > 0, rebuilt.var() / visible.var(), 0)
        unstable = ratio > _LARGEST_VARIANCE_RATIO
        velocity = velocity._replace(
            kernel=jnp.where(unstable, 0, velocity.kernel),
            bias=jnp.where(unstable, 0, velocity.bias),
        )
        descent = Descent(velocity, jnp.where(unstable, _RATE_CUT * rate, rate))
        diagnostics = Diagnostics(
            jnp.mean((rebuilt - visible) ** 2), activations.mean(), ratio, rate
        )
        return TrainState(
            state.step + 1, optax.tree.add(weights, velocity), {}, descent, {}
        ), diagnostics
