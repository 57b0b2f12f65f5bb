"""Everything that depends on which devices there are."""

import functools
import math
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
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
_IS_OLD_PMAP = jax.__version_info__ < (0, 8)  # as on Colab
_CPU_INFO = Path("/proc/cpuinfo")
_ONEDNN: dict[str, Any] = {
    "xla_cpu_experimental_onednn_custom_call": True,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE",
    "xla_cpu_prefer_vector_width": 512,
}


def cache_compilation() -> None:
    """Keep compiled programs between runs, unless the user has arranged that already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # oneDNN's scratch space is sized for the cores at compilation, and XLA aborts if it is too
        # small. JAX's key leaves them out.
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        folder = cache_folder("compiled") / f"{cores}-cores"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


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


@functools.cache
def onednn_instructions() -> str:
    """Return the best that oneDNN has on this CPU: "bfloat16", "avx512" or "avx2".

    It is "" if we do not use oneDNN, and on systems other than Linux, where we cannot tell.
    """
    if not (cpu_options() and _CPU_INFO.exists()):
        return ""
    flags = set(_CPU_INFO.read_text().split())
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() != "AVX2":
        if "avx512_bf16" in flags:
            return "bfloat16"
        if "avx512f" in flags:
            return "avx512"
    return "avx2" if "avx2" in flags else ""


def count() -> int:
    return jax.local_device_count()


def total() -> int:
    """Count the devices of every host."""
    return jax.device_count()


def own() -> slice:
    """Return this host's places among all the devices."""
    return slice(jax.process_index() * count(), (jax.process_index() + 1) * count())


def sharding(*axes: str, most: int | None = None) -> jax.sharding.Sharding:
    """Use this host's devices, or the first `most`. With no axes, an array is replicated."""
    chosen = jax.local_devices()[:most]
    if len(chosen) == 1 and _IS_OLD_PMAP:
        # Its vmap cannot take the gradient of a convolution whose arrays lie on a mesh.
        return jax.sharding.SingleDeviceSharding(chosen[0])
    return jax.NamedSharding(jax.sharding.Mesh(np.array(chosen), (AXIS,)), jax.P(*axes))


def replicate(tree: Tree, most: int | None = None) -> Tree:
    if _IS_OLD_PMAP and jax.process_count() > 1:
        tree = jax.device_get(tree)  # among hosts, it cannot move its own results
    return jax.device_put(tree, sharding(most=most))


def data_parallel(
    function: Callable[..., Any], *, sharded_output: bool = False, donate_first: bool = False
) -> Any:
    """pmap `function(replicated, replicated, sharded)`: the last has a leading device axis.

    Nothing checks a replicated output: `function` must make it equal on the devices of all hosts.
    A sharded one is this host's own work.
    """
    donated = (0,) if donate_first else ()
    # pmap's cache never lets go of its function. So the result owns ours, and pmap only borrows it.
    owned = functools.partial(function)
    borrowed = weakref.proxy(owned)
    mapped: Any = jax.pmap(
        lambda *arguments: borrowed(*arguments),
        AXIS,
        in_axes=(None, None, 0),
        out_axes=0 if sharded_output else None,
        devices=jax.local_devices() if sharded_output else None,
        donate_argnums=donated,
    )
    # pmap takes no compiler options, and under jit it cannot join the shares of several hosts.
    options = cpu_options() if jax.process_count() == 1 else {}
    if options:
        # The partial hides pmap's own `lower`, which jit would copy and which ignores the options.
        mapped = jax.jit(
            functools.partial(mapped), donate_argnums=donated, compiler_options=options
        )
    mapped.function = owned
    return mapped


def compute_dtype(precision: str, device: Any = None) -> jnp.dtype:
    """bfloat16 where it is native: TPUs, NVIDIA GPUs from Ampere on, and some CPUs."""
    if precision in ("float32", "bfloat16"):
        return jnp.dtype(precision)
    device = device or jax.local_devices()[0]
    if device.platform == "cpu":
        native = precision == "auto" and onednn_instructions() == "bfloat16"
    else:
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        native = device.platform == "tpu" or (major.isdecimal() and int(major) >= 8)
    return jnp.dtype(jnp.bfloat16 if native else jnp.float32)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = "RESOURCE_EXHAUSTED", "Out of memory allocating"
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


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
        remedy = f"To use a GPU, run: pip install 'jax[cuda12]=={jax.__version__}'"
        if sys.platform == "win32":
            remedy = "JAX has no GPU build for Windows. To use a GPU, install rootleaf in WSL 2."
        console.warn(f"NVIDIA's driver is installed, but JAX is running on the CPU. {remedy}")
