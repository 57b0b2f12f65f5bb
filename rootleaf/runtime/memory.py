"""How much memory is free, and what glibc does with the memory that a step on a CPU frees.

By default glibc unmaps XLA's scratch space after each dispatch, and faulting it in again takes up
to a third of a large network's step. Kept in the heap, it is reused.
"""

import contextlib
import ctypes
import importlib.util
import math
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from malloc.h
# Where glibc's own tuning of these ends up in a process that has freed large blocks.
_USUAL = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 32 * 2**20, _M_TRIM_THRESHOLD: 64 * 2**20}
_ROOM, _GROWTH = 2, 1.5  # in multiples of the peak after the first step

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of cgroups: its name for memory, its folder, and its limit, use and file cache.
_CGROUP_FILES = (
    ("", "", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _room_in_cgroups() -> Iterator[int]:
    """Yield what is left under each limit of a container or a cluster's job."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    own = dict(line.split(":", 2)[1:] for line in lines)
    for controller, mount, limit, used, cached in _CGROUP_FILES:
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_CGROUPS / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such file, or "max"
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                taken = int((folder / used).read_text()) - int(stats[cached])
                yield int((folder / limit).read_text()) - taken


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def process_bytes() -> int:
    return psutil.Process().memory_info().rss


def release() -> None:
    """Return freed memory to the system. glibc holds on to some 400 MB after a compilation."""
    if _glibc:
        _glibc.malloc_trim(0)


def _may_use_accelerator() -> bool:
    """Asking JAX would start its threads."""
    if platforms := jax.config.values["jax_platforms"]:
        return platforms != "cpu"
    return any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))


def use_one_heap() -> None:
    """Only the main heap can keep a large block. Call this before JAX starts its threads."""
    if _glibc and not _may_use_accelerator():
        _glibc.mallopt(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def keeping_freed(wanted: bool) -> Iterator[Callable[[], None]]:
    """Keep freed memory in the heap, if there is room. Call the result after each dispatch.

    The heap fragments, and can strand copies of the scratch space, so its growth is bounded.
    """
    if not (wanted and _glibc):
        yield lambda: None
        return
    import resource  # Windows has none

    largest_bytes = None

    def check_heap() -> None:
        nonlocal largest_bytes
        if largest_bytes is None:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            largest_bytes = math.inf
            if available_bytes() >= _ROOM * peak:
                largest_bytes = _GROWTH * peak
                _glibc.mallopt(_M_MMAP_MAX, 0)
                _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
        elif process_bytes() > largest_bytes:
            release()

    try:
        yield check_heap
    finally:
        for setting, value in _USUAL.items():
            _glibc.mallopt(setting, value)
        release()
