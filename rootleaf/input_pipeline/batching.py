"""Which images each step sees, and getting them to the device.

They go a block at a time: the batches of several consecutive steps.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.parallel import prefetched
from rootleaf.runtime import devices

ORDER, INIT, STEP, PRETRAIN = range(4)  # the streams of randomness that a seed gives


def stream_key(seed: int, stream: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), stream)


@functools.partial(jax.jit, static_argnums=2)
def epoch_order(key: jax.Array, epoch: int, count: int) -> jax.Array:
    return jax.random.permutation(jax.random.fold_in(key, epoch), count)


class Batch(NamedTuple):
    """[micro-batches, images, ...] on one device. A block of them is [devices, steps, ...].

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
        return math.ceil(examples / self.batch_size)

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


def _take(layout: Layout, data: Batch, order: jax.Array, block: jax.Array) -> Batch:
    indices = layout.indices(order, block)
    return Batch(*(jnp.take(column, indices, axis=0, mode="clip") for column in data))


class Feed:
    """Training blocks, gathered on the device if the data is resident and streamed otherwise.

    Each host streams only its own devices' images.
    """

    def __init__(
        self, dataset: Dataset, layout: Layout, seed: int, *, resident: bool, threads: int = 2
    ) -> None:
        self._dataset, self._layout, self._threads = dataset, layout, threads
        self._examples = len(dataset.splits[TRAIN])
        self.steps_per_epoch = layout.steps_for(self._examples)
        self._key = stream_key(seed, ORDER)
        self._sharded = devices.sharding(devices.AXIS, most=layout.devices)
        self._replicated = devices.sharding(most=layout.devices)
        self._data = None
        if resident:
            self._data = jax.device_put(self._read(np.arange(self._examples)), self._replicated)
            self._gather = jax.jit(functools.partial(_take, layout), out_shardings=self._sharded)

    def _read(self, indices: np.ndarray) -> Batch:
        rows = self._dataset.splits[TRAIN][indices]
        inputs = self._dataset.read(rows.ravel())
        return Batch(inputs.reshape(*rows.shape, -1), self._dataset.labels[rows])

    def _epoch_blocks(self, epoch: int, numbers: range) -> Iterator[Batch]:
        order = epoch_order(self._key, epoch, self._examples)
        if self._data is not None:
            order = jax.device_put(order, self._replicated)
            return (self._gather(self._data, order, number) for number in numbers)
        host_order = np.asarray(order)

        def load(number: int) -> Batch:
            block = self._read(self._layout.indices(host_order, number)[devices.own()])
            return jax.device_put(block, self._sharded)

        return prefetched(load, numbers, self._threads, ahead=self._threads)

    def blocks(self, step: int, stop: int) -> Iterator[tuple[Batch, int]]:
        """Yield the blocks for `step` up to `stop`, each with the step at which it is used up."""
        length = self._layout.block_steps
        while step < stop:
            epoch, into = divmod(step, self.steps_per_epoch)
            start = step - into
            step = min(stop, start + self.steps_per_epoch)
            numbers = range(into // length, -(-(step - start) // length))
            for number, block in zip(numbers, self._epoch_blocks(epoch, numbers), strict=True):
                yield block, min(step, start + (number + 1) * length)
