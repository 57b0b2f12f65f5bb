"""Learning-rate schedules."""

from typing import Any

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from rootleaf.training.step import Hyperparameters


def make_schedule(settings: ConfigDict, hyper: Hyperparameters) -> optax.Schedule:
    """Return the learning rate as a function of the number of steps already taken."""
    rate, total_steps = hyper.learning_rate, hyper.epochs * hyper.steps_per_epoch

    def after_warmup(step: Any) -> Any:
        if settings.kind == "cosine":
            return optax.cosine_decay_schedule(rate, 1)(step / total_steps)
        if settings.kind == "linear":
            return rate * (1 - step / total_steps)
        if settings.kind == "constant":
            return rate
        epochs = settings.step_epochs or [hyper.epochs * f for f in settings.step_fractions]
        starts: Any = [jnp.round(epoch * hyper.steps_per_epoch) for epoch in epochs]
        rates = [optax.constant_schedule(rate * factor) for factor in (1, *settings.step_factors)]
        return optax.join_schedules(rates, starts)(step)

    warmup_steps = jnp.maximum(settings.warmup_epochs * hyper.steps_per_epoch, 1)
    return lambda step: after_warmup(step) * jnp.minimum((step + 1) / warmup_steps, 1)
