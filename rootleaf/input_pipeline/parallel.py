"""Decoding many images on every core."""

import itertools
from collections.abc import Iterable, Iterator

import joblib

from rootleaf.input_pipeline.decoding import Decoded, Decoder, Encoded

_SLAB_BYTES = 32_000_000
_WORTH_PROCESSES = 2000  # images; processes take about half a second to start


def _decode_some(decoder: Decoder, images: list[Encoded]) -> list[Decoded]:
    return [decoder.attempt(image) for image in images]


def decode_slabs(
    decoder: Decoder, images: Iterable[Encoded], count: int
) -> Iterator[list[Decoded]]:
    """Decode `count` images in order, a slab at a time, so that memory stays bounded.

    Threads share Python's lock, which costs much on small files, so long jobs use processes.
    """
    workers = min(joblib.cpu_count(), max(count, 1))
    backend = "loky" if count >= _WORTH_PROCESSES else "threading"
    per_task = max(1, min(_SLAB_BYTES // (3 * decoder.image_size**2), count, 1024) // 16)
    remaining = iter(images)
    tasks = iter(lambda: list(itertools.islice(remaining, per_task)), [])
    options = {"idle_worker_timeout": 2} if backend == "loky" else {}
    with joblib.Parallel(workers, backend, batch_size=1, max_nbytes=None, **options) as parallel:
        while slab := list(itertools.islice(tasks, 8 * workers)):
            results = parallel(joblib.delayed(_decode_some)(decoder, task) for task in slab)
            yield list(itertools.chain.from_iterable(results))
