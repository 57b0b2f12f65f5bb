"""Several processes training one network. With one process, none of this does anything."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from rootleaf import console
from rootleaf.errors import UserError, some

_SILENCE_SECONDS = 30  # after this long without a sign of life, a host is taken for lost
_LOST = ("gloo", "nccl", "coordination service", "connection reset", "connection closed")


def connect(coordinator: str, process: int | None, processes: int | None) -> None:
    """Join the others. Only "auto" asks Slurm or a cloud's metadata service who they are."""
    if "jax_enable_preemption_service" in jax.config.values:  # JAX 0.7 has no such option
        jax.config.update("jax_enable_preemption_service", False)  # it would take our SIGTERM
    options: dict[str, Any] = {"heartbeat_timeout_seconds": _SILENCE_SECONDS}
    if coordinator != "auto":
        options |= {
            "coordinator_address": coordinator,
            # By default it would listen on every interface, and it has no authentication.
            "coordinator_bind_address": coordinator,
            "process_id": process,
            "num_processes": processes,
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Could not join the other hosts at {coordinator}: {error}") from error
    # gloo greets on standard output, which is for results.
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        max_over_hosts(0)
    finally:
        os.dup2(kept, 1)
        os.close(kept)
    if not is_leader():
        console.mute()


def count() -> int:
    return jax.process_count()


def is_leader() -> bool:
    return jax.process_index() == 0


def max_over_hosts(*values: int) -> list[int]:
    """Return the largest that any host has for each value, so that all act alike."""
    if count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def from_leader(make: Callable[[], Any]) -> Any:
    """Return on every host the dicts of arrays and plain values that the first host makes."""
    if count() == 1:
        return make()
    content = serialization.msgpack_serialize(make()) if is_leader() else b""
    (length,) = max_over_hosts(-(-len(content) // 4096))
    padded = np.frombuffer(content.ljust(4096 * length, b"\0"), np.int32)
    size = len(content) % 4096
    words, size = multihost_utils.broadcast_one_to_all((padded, np.int32(size)))
    return serialization.msgpack_restore(words.tobytes()[: int(size) - 4096 if size else None])


def check_alike(own: Mapping[str, Any]) -> None:
    texts = {name: json.dumps(value) for name, value in own.items()}
    first = from_leader(lambda: texts)
    differing = sorted(name for name in {*texts, *first} if texts.get(name) != first.get(name))
    if max_over_hosts(len(differing)) != [0]:
        what = f"This host differs from the first in {some(differing)}"
        raise UserError(
            f"{what if differing else 'Another host differs from this one'}. "
            "Give every host the same flags, data and number of devices."
        )


def own_shard(rows: np.ndarray) -> np.ndarray:
    """Return this host's part of `rows`, filled up from the start so that all are as long."""
    each = -(-len(rows) // count())
    return np.resize(rows, (count(), each))[jax.process_index()]


def gather_shards(results: Any, total: int) -> Any:
    """Return arrays for all `total` rows, from each host's arrays for its shard."""
    if count() == 1:
        return results
    gathered = multihost_utils.process_allgather(results, tiled=True)
    return jax.tree.map(lambda array: array[:total], gathered)


@contextlib.contextmanager
def explaining_lost_hosts() -> Iterator[None]:
    """Turn the error that a collective raises when another host has gone into a message."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if count() == 1 or not any(sign in str(error).lower() for sign in _LOST):
            raise
        raise UserError(
            "Another host has stopped. Any checkpoint is intact: repeat the command, on as many "
            "hosts as you have."
        ) from error
