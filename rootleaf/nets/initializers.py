"""Keras's kernel initialisers.

They give the values of JAX's, to rounding, but draw them flat: XLA's CPU backend takes a second
to compile a four-dimensional draw, once for every shape, and a tenth of that for a flat one.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

_TRUNCATED_STD = 0.87962566103423978  # of a standard normal cut at two deviations


def glorot_uniform(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return jax.random.uniform(key, (math.prod(shape),), dtype, -limit, limit).reshape(shape)


def he_normal(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    std = math.sqrt(2 / math.prod(shape[:-1])) / _TRUNCATED_STD
    return (jax.random.truncated_normal(key, -2, 2, (math.prod(shape),), dtype) * std).reshape(
        shape
    )
