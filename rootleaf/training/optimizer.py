"""Schedules, optimisers and the max-norm constraint."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

_KERAS_EPSILON = 1e-7


def make_schedule(config: ConfigDict, steps_per_epoch: int) -> optax.Schedule:
    """Return the learning rate as a function of the number of steps already taken."""
    rate, schedule = config.optimizer.learning_rate, config.schedule
    main = optax.constant_schedule(rate)
    if schedule.kind == "steps":
        rates = [optax.constant_schedule(rate * f) for f in (1, *schedule.step_factors)]
        starts = [round(epoch * steps_per_epoch) for epoch in schedule.step_epochs]
        main = optax.join_schedules(rates, starts)
    elif schedule.kind == "cosine":
        main = optax.cosine_decay_schedule(rate, config.epochs * steps_per_epoch)
    warmup_steps = max(schedule.warmup_epochs * steps_per_epoch, 1)
    return lambda step: main(step) * jnp.minimum((step + 1) / warmup_steps, 1)


def _convolution_kernels(params: Any) -> Any:
    return jax.tree.map(lambda value: value.ndim == 4, params)


def make_optimizer(config: ConfigDict, steps_per_epoch: int) -> optax.GradientTransformation:
    settings = config.optimizer
    if settings.name == "adam":
        direction = optax.scale_by_adam(b1=settings.momentum, eps=_KERAS_EPSILON)
    else:
        direction = optax.trace(decay=settings.momentum)

    # The places in this chain are part of the checkpoint format.
    return optax.chain(
        # Before Adam, as a penalty in the loss would be. After it, this would be AdamW.
        optax.add_decayed_weights(2 * settings.l2, _convolution_kernels),
        direction,
        optax.scale_by_learning_rate(make_schedule(config, steps_per_epoch)),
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

    return jax.tree.map(bound, params, _convolution_kernels(params))
