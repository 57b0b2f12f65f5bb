"""BatchNorm, with the variables of `nn.BatchNorm`, in few passes over the map."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from rootleaf.runtime import devices

_SMALL_MAP_VALUES = 2**20  # up to here, a GPU spends longer on launching a kernel than in it


def _channel_means(a: jax.Array, b: jax.Array) -> Sequence[jax.Array]:
    if devices.on_gpu() and a.size <= _SMALL_MAP_VALUES:
        return jnp.split(jnp.concatenate([a, b], -1).mean((0, 1, 2)), 2)  # as one reduction
    return a.mean((0, 1, 2)), b.mean((0, 1, 2))


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, axis_name: str | None
) -> tuple[tuple[jax.Array, ...], Any]:
    values = x.astype(jnp.float32)
    moments = _channel_means(values, values * values)
    mean, square = lax.pmean(moments, axis_name) if axis_name else moments
    variance = jnp.maximum(square - mean * mean, 0)
    inverse_std = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_std
    y = (values * gain + (bias - mean * gain)).astype(x.dtype)
    return (y, mean, variance), (x, mean, inverse_std, gain)


def _backward(
    epsilon: float, axis_name: str | None, saved: Any, grads: tuple[jax.Array, ...]
) -> tuple[jax.Array, ...]:
    """The usual closed form. The statistics only feed running averages, so have no gradient."""
    x, mean, inverse_std, gain = saved
    values, grad = x.astype(jnp.float32), grads[0].astype(jnp.float32)
    grad_mean, product_mean = _channel_means(grad, grad * values)
    own = grad_mean, (product_mean - mean * grad_mean) * inverse_std  # of this device's images
    shift, slope = lax.pmean(own, axis_name) if axis_name else own
    x_grad = gain * (grad - shift - (values - mean) * (inverse_std * slope))
    count = x.size // x.shape[-1]
    return x_grad.astype(x.dtype), count * own[1], count * own[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _normalise(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, axis_name: str | None
) -> tuple[jax.Array, ...]:
    """Return `x` normalised by its batch's statistics, and that mean and variance."""
    return _forward(x, scale, bias, epsilon, axis_name)[0]


_normalise.defvjp(_forward, _backward)


class BatchNorm(nn.Module):
    use_running_average: bool
    momentum: float
    epsilon: float
    axis_name: str | None = None
    use_scale: bool = True

    @nn.compact
    def __call__(self, x: jax.Array, conv_bias: jax.Array | float = 0.0) -> jax.Array:
        """Normalise `x + conv_bias`. That cancels the bias, so only the running mean gets it."""
        shape = x.shape[-1:]
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        scale = (
            self.param("scale", nn.initializers.ones, shape) if self.use_scale else jnp.ones(shape)
        )
        bias = self.param("bias", nn.initializers.zeros, shape)
        if self.use_running_average:
            gain = scale * lax.rsqrt(running_variance.value + self.epsilon)
            offset = bias + (conv_bias - running_mean.value) * gain
            return (x.astype(jnp.float32) * gain + offset).astype(x.dtype)

        y, mean, variance = _normalise(x, scale, bias, self.epsilon, self.axis_name)
        if not self.is_initializing():
            for running, new in (running_mean, mean + conv_bias), (running_variance, variance):
                running.value = self.momentum * running.value + (1 - self.momentum) * new
        return y
