"""A small network's arrays as a few flat vectors, so that a GPU updates each in one launch.

For such a network, launching kernels is most of a step. XLA cancels a packing against the unpacking
before it, so this changes neither the state's form nor any value.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rootleaf.runtime import devices

_MOST_VALUES = 4_000_000  # past this, the extra copy takes longer than the launches that it saves


def _is_worth_packing(tree: Any) -> bool:
    arrays = jax.tree.leaves(tree)
    return (
        isinstance(tree, dict)
        and devices.on_gpu()
        and {array.dtype for array in arrays} == {np.dtype(np.float32)}
        and sum(array.size for array in arrays) <= _MOST_VALUES
    )


def _flatten(tree: Any) -> jax.Array:
    """Kernels go in cuDNN's order, with the output channel first, and so need no transposing."""
    arrays = (jnp.moveaxis(x, -1, -4) if x.ndim >= 4 else x for x in jax.tree.leaves(tree))
    return jnp.concatenate([array.ravel() for array in arrays])


def _unflatten(like: Any, vector: jax.Array) -> Any:
    shapes = [array.shape for array in jax.tree.leaves(like)]
    pieces = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    arrays = []
    for piece, shape in zip(pieces, shapes, strict=True):
        if len(shape) >= 4:
            piece = jnp.moveaxis(piece.reshape(*shape[:-4], shape[-1], *shape[-4:-1]), -4, -1)
        arrays.append(piece.reshape(shape))
    return jax.tree.unflatten(jax.tree.structure(like), arrays)


def pack(state: Any, skip: bool = False) -> tuple[Any, Callable[[Any], Any]]:
    """Return `state` with each dict of arrays as one vector, and the function that undoes that."""
    if skip:
        return state, lambda same: same

    def packed(part: Any) -> Any:
        return _flatten(part) if _is_worth_packing(part) else part

    def unpacked(like: Any, part: Any) -> Any:
        return _unflatten(like, part) if _is_worth_packing(like) else part

    def is_dict(part: Any) -> bool:
        return isinstance(part, dict)

    return (
        jax.tree.map(packed, state, is_leaf=is_dict),
        lambda new: jax.tree.map(unpacked, state, new, is_leaf=is_dict),
    )


def on_packed(elementwise: optax.GradientTransformation) -> optax.GradientTransformation:
    """Run a transformation that treats each value by itself on the packed gradients and state."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        packed, unpack = pack((grads, state))
        return unpack(elementwise.update(*packed))

    return optax.GradientTransformation(elementwise.init, update)
