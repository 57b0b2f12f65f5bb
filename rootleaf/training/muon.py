"""Muon (Keller Jordan, 2024), in the form that his airbench uses.

A backbone's kernels take orthogonalised steps, at a fixed norm. The biases and the head take
Nesterov steps. Optax's Muon scales its steps otherwise, and does not hold the norm.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from rootleaf.nets import stacks
from rootleaf.nets.classifier import is_frozen

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3
_TINY = 1e-7


def orthogonalised(kernel: jax.Array) -> jax.Array:
    """Bring the singular values of [inputs, outputs] towards 1, by Newton and Schulz."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    is_wide = matrix.shape[0] < matrix.shape[1]
    tall = (matrix.T if is_wide else matrix) / (jnp.linalg.norm(matrix) + _TINY)
    for _ in range(_ITERATIONS):
        gram = tall.T @ tall
        tall = _QUINTIC[0] * tall + tall @ (_QUINTIC[1] * gram + _QUINTIC[2] * gram @ gram)
    return (tall.T if is_wide else tall).reshape(kernel.shape)


def _from_fixed_norm(step: jax.Array, kernel: Any) -> jax.Array:
    """Add the change that gives the kernel's filters a mean square norm of 1."""
    return step + kernel * (math.sqrt(kernel.shape[-1]) / (optax.tree.norm(kernel) + _TINY) - 1)


def _for_each_kernel(function: Callable[..., jax.Array]) -> optax.GradientTransformation:
    def apply(path: Any, step: jax.Array, kernel: jax.Array) -> jax.Array:
        return (jax.vmap(function) if stacks.is_stacked(path) else function)(step, kernel)

    return optax.stateless(lambda steps, params: jax.tree.map_with_path(apply, steps, params))


def _role(path: Any, value: jax.Array) -> str:
    if is_frozen(path):
        return "frozen"
    role = "kernel" if stacks.layer_ndim(path, value) > 1 else "bias"
    return role if path[0].key == "backbone" else f"head_{role}"


def muon(settings: ConfigDict, schedule: optax.Schedule) -> optax.GradientTransformation:
    def nesterov(
        rate_factor: float, decay: float = settings.muon.decay
    ) -> optax.GradientTransformation:
        return optax.chain(
            optax.scale(rate_factor),
            optax.add_decayed_weights(decay),
            optax.trace(settings.muon.momentum, nesterov=True),
            optax.scale_by_learning_rate(schedule),
        )

    rules = {
        "kernel": optax.chain(
            optax.trace(settings.momentum, nesterov=True),
            _for_each_kernel(lambda step, _: orthogonalised(step)),
            optax.scale_by_learning_rate(schedule),
            _for_each_kernel(_from_fixed_norm),
        ),
        "bias": nesterov(settings.muon.bias_rate_factor),
        "head_kernel": nesterov(settings.muon.head_rate_factor),
        "head_bias": nesterov(settings.muon.head_rate_factor, 0),
        "frozen": optax.set_to_zero(),
    }
    return optax.partition(rules, lambda params: jax.tree.map_with_path(_role, params))
