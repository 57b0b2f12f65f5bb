"""Keeping XLA's CPU backend from fusing too much."""

from typing import TypeVar

from jax import lax

from rootleaf.runtime import devices

Tree = TypeVar("Tree")


def barrier(values: Tree) -> Tree:
    """Have a CPU compute `values` once and keep them, rather than again inside each reader."""
    return lax.optimization_barrier(values) if devices.on_cpu() else values
