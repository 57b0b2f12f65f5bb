"""Which images each step sees, and getting them to the device a block of steps at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN

Item = TypeVar("Item")
Result = TypeVar("Result")

ORDER, INIT, STEP, PRETRAIN = range(4)  # the streams of randomness that a seed gives


def stream_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)


@functools.partial(jax.jit, static_argnums=2)
def epoch_order(key: jax.Array, epoch: int, count: int) -> jax.Array:
    return jax.random.permutation(jax.random.fold_in(key, epoch), count)


class Block(NamedTuple):
    """Consecutive batches, as [devices, steps, micro-batches, images, ...].

    Each input is flat, because accelerators pad a last axis of three channels many times over.
    """

    inputs: Any
    labels: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    """How an epoch divides into blocks, and a batch among micro-batches and devices."""

    batch_size: int
    devices: int = 1
    micro_batches: int = 1
    block_steps: int = 1

    def steps_for(self, examples: int) -> int:
        return -(-examples // self.batch_size)

    @property
    def positions(self) -> np.ndarray:
        """Each slot's place in the batch, as [devices, micro-batches, images].

        A micro-batch holds the same images on any number of devices.
        """
        places = np.arange(self.batch_size, dtype=np.int32)
        return places.reshape(self.micro_batches, self.devices, -1).swapaxes(0, 1)

    def indices(self, order: Any, block: Any) -> Any:
        """Return a block's examples, from NumPy or JAX. The epoch's last batch wraps round."""
        steps = block * self.block_steps + np.arange(self.block_steps, dtype=np.int32)
        places = steps[:, None, None] * self.batch_size + self.positions[:, None]
        return order[places % len(order)]


def prefetched(
    load: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """Yield `load(item)` in order, working ahead in other threads."""
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    iterator = iter(grain.MapDataset.source(items).map(load).to_iter_dataset(options))
    try:
        yield from iterator
    finally:
        iterator.close()


def _take(layout: Layout, data: Block, order: jax.Array, block: jax.Array) -> Block:
    indices = layout.indices(order, block)
    return Block(*(jnp.take(column, indices, axis=0, mode="clip") for column in data))


class Feed:
    """Training blocks, gathered on the device if the data is resident and streamed otherwise.

    `own` is this host's places among the layout's devices, whose images alone it streams.
    """

    def __init__(
        self,
        dataset: Dataset,
        layout: Layout,
        seed: int,
        mesh: jax.sharding.Mesh,
        *,
        resident: bool,
        threads: int = 2,
        own: slice = slice(None),
    ) -> None:
        self._dataset, self._layout, self._threads = dataset, layout, threads
        self._own = own
        self._examples = len(dataset.splits[TRAIN])
        self.steps_per_epoch = layout.steps_for(self._examples)
        self._key = stream_key(seed, ORDER)
        self._divided = jax.NamedSharding(mesh, jax.P(*mesh.axis_names))
        self._whole = jax.NamedSharding(mesh, jax.P())
        self._data = None
        if resident:
            self._data = jax.device_put(self._read(np.arange(self._examples)), self._whole)
            self._gather = jax.jit(_take, static_argnums=0, out_shardings=self._divided)

    def _read(self, indices: np.ndarray) -> Block:
        rows = self._dataset.splits[TRAIN][indices]
        inputs = self._dataset.read(rows.ravel())
        return Block(inputs.reshape(*rows.shape, -1), self._dataset.labels[rows])

    def blocks(self, epoch: int, numbers: range) -> Iterator[Block]:
        order = epoch_order(self._key, epoch, self._examples)
        if self._data is not None:
            order = jax.device_put(order, self._whole)
            return (self._gather(self._layout, self._data, order, number) for number in numbers)
        host_order = np.asarray(order)

        def load(number: int) -> Block:
            block = self._read(self._layout.indices(host_order, number)[self._own])
            return jax.device_put(block, self._divided)

        return prefetched(load, numbers, self._threads)

    def spans(self, step: int, stop: int) -> Iterator[tuple[Block, int]]:
        """Yield the blocks for `step` up to `stop`, each with the step at which it is used up."""
        length = self._layout.block_steps
        while step < stop:
            epoch, into = divmod(step, self.steps_per_epoch)
            start = step - into
            step = min(stop, start + self.steps_per_epoch)
            numbers = range(into // length, -(-(step - start) // length))
            for number, block in zip(numbers, self.blocks(epoch, numbers), strict=True):
                yield block, min(step, start + (number + 1) * length)
