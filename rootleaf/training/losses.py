"""Losses, as `(logits, targets) -> [images]`. Each row of `targets` is a distribution."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from rootleaf.nets.classifier import MASKED_LOGIT

Loss = Callable[[jax.Array, jax.Array], jax.Array]


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.asarray(optax.softmax_cross_entropy(logits, targets))


def with_label_smoothing(loss: Loss, share: float) -> Loss:
    def smoothed(logits: jax.Array, targets: jax.Array) -> jax.Array:
        real = logits > MASKED_LOGIT  # a head's spare outputs get none
        return loss(logits, (1 - share) * targets + share * real / real.sum(-1, keepdims=True))

    return smoothed
