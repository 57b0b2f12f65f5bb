"""Reading and decoding images ahead of their use, on every core."""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from rootleaf.input_pipeline.decoding import Decoded, Decoder, Encoded

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASK_IMAGES = 8
_MOST_AHEAD = 512


def prefetched(
    load: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """Yield `load(item)` in order, while other threads work on up to `ahead` later items."""
    pool = ThreadPoolExecutor(threads)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def decode_slabs(
    decoder: Decoder, images: Iterable[Encoded], slab_size: int, hash_pixels: bool = False
) -> Iterator[list[Decoded]]:
    """Decode `images` in order, working a bounded way ahead of the slab that is being used.

    Pillow releases Python's lock, and threads beat processes, which have to send the pixels back.
    """
    workers, remaining = os.cpu_count() or 1, iter(images)
    ahead = max(2 * workers, min(slab_size, _MOST_AHEAD) // _TASK_IMAGES)

    def decode(task: list[Encoded]) -> list[Decoded]:
        return [decoder.attempt(encoded, hash_pixels) for encoded in task]

    tasks = iter(lambda: list(itertools.islice(remaining, _TASK_IMAGES)), [])
    with contextlib.closing(prefetched(decode, tasks, workers, ahead)) as results:
        decoded = itertools.chain.from_iterable(results)
        while slab := list(itertools.islice(decoded, slab_size)):
            yield slab
