"""Schedules, optimisers and the max-norm constraint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from rootleaf.nets.classifier import FROZEN
from rootleaf.training.muon import muon

_KERAS_EPSILON = 1e-7


class Pace(NamedTuple):
    """How long and how fast one network trains. They may be traced, so leaves share a program."""

    steps_per_epoch: Any
    epochs: Any
    learning_rate: Any


def make_schedule(schedule: ConfigDict, pace: Pace) -> optax.Schedule:
    """Return the learning rate as a function of the number of steps already taken."""
    steps_per_epoch, epochs, rate = pace

    def main(step: Any) -> Any:
        if schedule.kind == "cosine":
            return optax.cosine_decay_schedule(rate, 1)(step / (epochs * steps_per_epoch))
        if schedule.kind == "linear":
            return rate * (1 - step / (epochs * steps_per_epoch))
        factors = (1, *schedule.step_factors) if schedule.kind == "steps" else (1,)
        rates = [optax.constant_schedule(rate * factor) for factor in factors]
        starts: Any = [jnp.round(epoch * steps_per_epoch) for epoch in schedule.step_epochs]
        return optax.join_schedules(rates, starts)(step)

    warmup_steps = jnp.maximum(schedule.warmup_epochs * steps_per_epoch, 1)
    return lambda step: main(step) * jnp.minimum((step + 1) / warmup_steps, 1)


def _kernels(params: Any, dense: bool = False) -> Any:
    """Mark the convolution kernels that are trained, and perhaps the dense ones."""

    def marked(path: Any, value: jax.Array) -> bool:
        return value.ndim >= (2 if dense else 4) and all(step.key != FROZEN for step in path)

    return jax.tree.map_with_path(marked, params)


def make_optimizer(settings: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    if settings.name == "muon":
        return muon(settings, schedule)
    if settings.name == "adam":
        direction = optax.scale_by_adam(b1=settings.momentum, eps=_KERAS_EPSILON)
    else:
        direction = optax.trace(decay=settings.momentum)

    # The places in this chain are part of the checkpoint format.
    return optax.chain(
        # Before Adam, as a penalty in the loss would be. After it, this would be AdamW.
        optax.add_decayed_weights(2 * settings.l2, lambda tree: _kernels(tree, settings.l2_dense)),
        direction,
        optax.scale_by_learning_rate(schedule),
        optax.masked(
            optax.scale(settings.backbone_rate_factor),
            lambda params: {part: part == "backbone" for part in params},
        ),
    )


def constrain(params: Any, max_norm: float, per_filter: bool) -> Any:
    """Keras's MaxNorm on each convolution kernel. Its default norm is over the first axis alone."""

    def bound(kernel: jax.Array, applies: bool) -> jax.Array:
        if not (applies and max_norm):
            return kernel
        norm = jnp.sqrt(jnp.sum(kernel**2, (0, 1, 2) if per_filter else 0, keepdims=True))
        return kernel * (jnp.minimum(norm, max_norm) / (norm + _KERAS_EPSILON))

    return jax.tree.map(bound, params, _kernels(params))
