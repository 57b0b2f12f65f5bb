"""Decoding many images on every core."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from rootleaf.input_pipeline.decoding import Decoded, Decoder, Encoded

_TASK_IMAGES = 8
_MOST_AHEAD = 512


def decode_slabs(
    decoder: Decoder, images: Iterable[Encoded], slab_size: int, hash_pixels: bool = False
) -> Iterator[list[Decoded]]:
    """Decode `images` in order, working a bounded way ahead of the slab that is being used.

    Pillow releases Python's lock, and threads beat processes, which have to send the pixels back.
    """
    workers, remaining = os.cpu_count() or 1, iter(images)
    ahead = max(2 * workers, min(slab_size, _MOST_AHEAD) // _TASK_IMAGES)
    pool = ThreadPoolExecutor(workers)

    def decode(task: list[Encoded]) -> list[Decoded]:
        return [decoder.attempt(encoded, hash_pixels) for encoded in task]

    def results() -> Iterator[Decoded]:
        pending: collections.deque[Future[list[Decoded]]] = collections.deque()
        while task := list(itertools.islice(remaining, _TASK_IMAGES)):
            pending.append(pool.submit(decode, task))
            if len(pending) > ahead:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()

    decoded = results()
    try:
        yield from iter(lambda: list(itertools.islice(decoded, slab_size)), [])
    finally:
        pool.shutdown(cancel_futures=True)
