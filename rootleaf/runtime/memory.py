"""What glibc does with the memory that a step on a CPU frees.

By default it unmaps a dispatch's scratch space, and faulting that in again takes up to a third of
a large network's step. Kept in the heap, it is reused; but the heap fragments, and strands copies.
"""

import ctypes
import functools
import math
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_ROOM, _GROWTH = 2, 1.5  # in multiples of the peak after the first step

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_owned = False


def release() -> None:
    """Return freed memory to the system. glibc holds on to some 400 MB after a compilation."""
    if _glibc:
        _glibc.malloc_trim(0)


def own() -> None:
    """Let `tend` change malloc's settings for good. Call it before JAX starts its threads."""
    global _owned
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)  # the other arenas map every large block
        _owned = True


@functools.cache
def _keep_freed() -> float:
    """Keep freed memory if the machine has room, and return how large the process may then be."""
    import resource  # Windows has none

    need = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if not _glibc or psutil.virtual_memory().available < _ROOM * need:
        return math.inf
    _glibc.mallopt(_M_MMAP_MAX, 0)
    _glibc.mallopt(_M_TRIM_THRESHOLD, -1)
    return _GROWTH * need


def tend() -> None:
    """Call this after each dispatch."""
    if _owned and psutil.Process().memory_info().rss > _keep_freed():
        release()
