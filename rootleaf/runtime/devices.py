"""Everything that depends on which devices there are."""

import functools
import math
import os
import shutil
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import cache_folder

AXIS = "devices"

Tree = TypeVar("Tree")

_COMPILATION_CACHE_BYTES = 2_000_000_000
_CPU_RESIDENT_BYTES = 400_000_000  # past this, the system's file cache serves as well
_ONEDNN: dict[str, Any] = {
    "xla_cpu_experimental_onednn_custom_call": True,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


def cache_compilation() -> None:
    """Keep compiled programs between runs, unless the user has arranged that already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def cpu_options() -> dict[str, Any]:
    """Return the compiler options that hand convolutions and products to oneDNN, if XLA has it.

    They are given to our own programs alone, and not to a user who sets XLA's CPU flags.
    """
    if not on_cpu() or "--xla_cpu_" in os.environ.get("XLA_FLAGS", ""):
        return {}
    matrix = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    try:
        probe = jax.jit(jnp.matmul).lower(matrix, matrix).compile(_ONEDNN)
    except jax.errors.JaxRuntimeError:  # the options are experimental, so a later XLA may lack them
        return {}
    return _ONEDNN if "__onednn$" in (probe.as_text() or "") else {}


def count() -> int:
    return jax.local_device_count()


def total() -> int:
    """Count the devices of every host."""
    return jax.device_count()


def own() -> slice:
    """Return this host's places among all the devices."""
    return slice(jax.process_index() * count(), (jax.process_index() + 1) * count())


def mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.local_devices()), (AXIS,))


def replicate(tree: Tree) -> Tree:
    return jax.device_put(tree, jax.NamedSharding(mesh(), jax.P()))


def data_parallel(
    function: Callable[..., Any], *, divided_output: bool = False, donate_first: bool = False
) -> Any:
    """pmap `function(whole, whole, divided)`, whose last argument has a leading device axis.

    Nothing checks an undivided output: `function` must make it equal on the devices of all hosts.
    A divided one is this host's own work.
    """
    donated = (0,) if donate_first else ()
    mapped = jax.pmap(
        function,
        AXIS,
        in_axes=(None, None, 0),
        out_axes=0 if divided_output else None,
        devices=jax.local_devices() if divided_output else None,
        donate_argnums=donated,
    )
    # pmap takes no compiler options, and under jit it cannot join the shares of several hosts.
    options = cpu_options() if jax.process_count() == 1 else {}
    if not options:
        return mapped
    # The partial hides pmap's own `lower`, which jit would copy and which ignores the options.
    return jax.jit(functools.partial(mapped), donate_argnums=donated, compiler_options=options)


def compute_dtype(precision: str, device: Any = None) -> jnp.dtype:
    """bfloat16 where it is native: TPUs, and NVIDIA GPUs from Ampere on."""
    if precision != "auto":
        return jnp.dtype(precision)
    device = device or jax.local_devices()[0]
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    native = device.platform == "tpu" or (major.isdecimal() and int(major) >= 8)
    return jnp.dtype(jnp.bfloat16 if native else jnp.float32)


def memory_bytes() -> float:
    """What JAX may use of one accelerator, which on a GPU is less than the card has."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def resident_bytes() -> float:
    """How much data to keep on each device."""
    known = not on_cpu() and math.isfinite(memory_bytes())
    return memory_bytes() / 4 if known else _CPU_RESIDENT_BYTES / count()


def check_batch_size(batch_size: int) -> None:
    if batch_size % total():
        fitting = max(1, round(batch_size / total())) * total()
        raise UserError(
            f"batch_size is {batch_size}, which the {total()} devices do not divide. "
            f"Use a multiple of {total()}, such as --config.batch_size={fitting}."
        )


def announce(precision: str) -> None:
    kind = jax.local_devices()[0].device_kind
    console.say(f"Device: {total()} x {kind}, {compute_dtype(precision)}")
    if on_cpu() and shutil.which("nvidia-smi") and not jax.config.values["jax_platforms"]:
        console.warn(
            "NVIDIA's driver is installed, but JAX is running on the CPU. "
            "To use a GPU, run: pip install 'jax[cuda12]'"
        )
