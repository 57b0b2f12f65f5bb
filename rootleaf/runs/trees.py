"""Training states as nested dicts of NumPy arrays, whatever containers Optax uses, and back."""

from typing import Any, TypeVar

import jax
from flax import serialization, traverse_util

Tree = TypeVar("Tree")


def _is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def to_saved(tree: Any) -> dict[str, Any]:
    plain = jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)
    return jax.device_get(serialization.to_state_dict(plain))


def from_saved(like: Tree, saved: dict[str, Any]) -> Tree:
    """Fill each array of `like` from the same place in `saved`. Empty containers do not matter."""
    arrays = traverse_util.flatten_dict(saved)
    wanted = traverse_util.flatten_dict(serialization.to_state_dict(like), keep_empty_nodes=True)
    for path, value in wanted.items():
        if hasattr(value, "dtype"):
            wanted[path] = (
                jax.random.wrap_key_data(arrays[path]) if _is_key(value) else arrays[path]
            )
    return serialization.from_state_dict(like, traverse_util.unflatten_dict(wanted))
