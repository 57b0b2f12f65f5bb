"""Blocks of one shape, whose variables are stacked along a first axis as `nn.scan` stacks them.

A deep network then has as few arrays to trace, update and save as a shallow one. A stack is named
after its members: `stage2_block2-9` holds `stage2_block2` up to `stage2_block9`.
"""

import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from rootleaf.nets.cpu.fusion import barrier

_STACK_NAME = re.compile(r"(stage\d_block)(\d+)-(\d+)")


def members(name: str) -> list[str]:
    """Return the names of a stack's blocks, or none if `name` is not a stack's."""
    match = _STACK_NAME.fullmatch(name)
    if not match:
        return []
    return [f"{match[1]}{i}" for i in range(int(match[2]), int(match[3]) + 1)]


def is_stacked(path: jax.tree_util.KeyPath) -> bool:
    return any(members(entry.key) for entry in path)


def layer_ndim(path: jax.tree_util.KeyPath, value: Any) -> int:
    """Return the number of axes that one layer's part of `value` has."""
    return value.ndim - 1 if is_stacked(path) else value.ndim


def unstack(params: Any) -> Any:
    """Return `params` with each block of the backbone under its own name."""
    layers = {}
    for path, value in traverse_util.flatten_dict(params).items():
        if names := members(path[1]):
            for name, own in zip(names, jnp.unstack(value), strict=True):
                layers[path[0], name, *path[2:]] = own
        else:
            layers[path] = value
    return traverse_util.unflatten_dict(layers)


def restack(layers: Any, like: Any) -> Any:
    """Undo `unstack(like)`."""
    flat, params = traverse_util.flatten_dict(layers), {}
    for path in traverse_util.flatten_dict(like):
        if names := members(path[1]):
            params[path] = jnp.stack([flat[path[0], name, *path[2:]] for name in names])
        else:
            params[path] = flat[path]
    return traverse_util.unflatten_dict(params)


def scanned(stack: nn.Module, x: jax.Array, *, remat: bool) -> jax.Array:
    """Apply the stack's blocks in a loop, which compiles as one block."""

    def apply(block: nn.Module, x: jax.Array) -> tuple[jax.Array, None]:
        return block(x), None

    loop = nn.scan(
        nn.remat(apply, prevent_cse=False) if remat else apply,
        variable_axes={"params": 0, "batch_stats": 0},
        split_rngs={"params": True},
        length=len(members(stack.name or "")),
        check_constancy_invariants=False,
    )
    return loop(stack, x)[0]


def unrolled(stack: nn.Module, x: jax.Array) -> jax.Array:
    """Apply the stack's blocks one after another, tracing only the first.

    This trains faster than a loop, which copies every activation out and back for the gradient.
    """
    block = stack.clone(parent=None)
    apply = jax.jit(lambda variables, x: block.apply(variables, x, mutable="batch_stats"))
    arrays, structure = jax.tree.flatten(stack.variables)
    updates = []
    for own in zip(*map(jnp.unstack, arrays), strict=True):
        # Behind barriers every block has the same kernels, and XLA compiles each of them once.
        x, updated = apply(barrier(jax.tree.unflatten(structure, own)), x)
        updates.append(barrier(updated.get("batch_stats", {})))
    for name, value in jax.tree.map(lambda *each: jnp.stack(each), *updates).items():
        stack.put_variable("batch_stats", name, value)
    return x
