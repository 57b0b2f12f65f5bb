"""Pools with 3x3 windows that overlap, at stride 2. Their input follows a ReLU."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from rootleaf.nets.layers import layer_keys


def _windows(x: jax.Array, padding: int) -> list[jax.Array]:
    """Return the nine members of every window. Zero padding never wins, and is never drawn."""
    if padding:
        x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))

    def every_other(x: jax.Array, start: int, axis: int) -> jax.Array:
        count = (x.shape[axis] - 1) // 2
        return lax.slice_in_dim(x, start, start + 2 * count - 1, 2, axis)

    return [every_other(every_other(x, i, 1), j, 2) for i in range(3) for j in range(3)]


def _spread(shape: tuple[int, ...], padding: int, chosen: jax.Array, grad: jax.Array) -> jax.Array:
    """Send each window's gradient to its chosen member, with no scatter.

    The input is taken as four interleaved grids. A pixel in each has a fixed place in the one,
    two or four windows that hold it.
    """
    images, down, across, channels = grad.shape

    def share(i: int, j: int) -> jax.Array:
        edges = ((0, 0), (i // 2, 1 - i // 2), (j // 2, 1 - j // 2), (0, 0))
        return jnp.pad(jnp.where(chosen == 3 * i + j, grad, 0), edges)

    def grid(row: int, column: int) -> jax.Array:
        places = ((i, j) for i in range(row, 3, 2) for j in range(column, 3, 2))
        return functools.reduce(jnp.add, (share(*place) for place in places))

    rows = [jnp.stack([grid(row, 0), grid(row, 1)], axis=3) for row in (0, 1)]
    whole = jnp.stack(rows, axis=2).reshape(images, 2 * down + 2, 2 * across + 2, channels)
    return whole[:, padding : padding + shape[1], padding : padding + shape[2]]


def _largest(windows: list[jax.Array], _: object) -> tuple[jax.Array, jax.Array]:
    value, chosen = windows[0], jnp.zeros(windows[0].shape, jnp.int8)
    for place, member in enumerate(windows[1:], 1):
        value, chosen = jnp.maximum(value, member), jnp.where(member > value, place, chosen)
    return value, chosen


def _drawn(windows: list[jax.Array], uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Take the last active member that starts at or below the draw, so rounding cannot miss."""
    point = uniform * sum(member.astype(jnp.float32) for member in windows)
    value, chosen = windows[0], jnp.zeros(windows[0].shape, jnp.int8)
    below = windows[0].astype(jnp.float32)
    for place, member in enumerate(windows[1:], 1):
        taken = (point >= below) & (member > 0)
        value, chosen = jnp.where(taken, member, value), jnp.where(taken, place, chosen)
        below += member
    return value, chosen


def _pick(x: jax.Array, padding: int, uniform: jax.Array | None) -> jax.Array:
    """Output one member of each window: the largest, or one drawn with `uniform`."""
    choose = _largest if uniform is None else _drawn

    @jax.custom_vjp
    def pick(x: jax.Array, uniform: jax.Array) -> jax.Array:
        return choose(_windows(x, padding), uniform)[0]

    shape = x.shape
    pick.defvjp(
        lambda x, uniform: choose(_windows(x, padding), uniform),
        lambda chosen, grad: (_spread(shape, padding, chosen, grad), None),
    )
    return pick(x, uniform)


class OverlappingPool(nn.Module):
    """Max pooling, or the stochastic pooling of Zeiler and Fergus (2013).

    That draws a member of each window in proportion to its value, and when scoring gives the mean
    of such draws.
    """

    stochastic: bool = False
    padding: int = 0

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None) -> jax.Array:
        windows = _windows(x, self.padding)
        if not train and self.stochastic:
            total = functools.reduce(jnp.add, windows)
            squares = functools.reduce(jnp.add, (member * member for member in windows))
            return squares / jnp.where(total > 0, total, 1)
        if not train:
            return functools.reduce(jnp.maximum, windows)
        if not self.stochastic:
            return _pick(x, self.padding, None)
        shape = windows[0].shape
        draws = jax.vmap(lambda key: jax.random.uniform(key, (windows[0][0].size,)))
        return _pick(x, self.padding, draws(layer_keys(self, keys, len(x))).reshape(shape))
