"""Running a trained root and its leaves, which are loaded as they are needed."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rootleaf.errors import UserError
from rootleaf.inference.search import Leaves, Search
from rootleaf.input_pipeline.dataset import decoder_for
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runs.run_folder import Record, RunFolder
from rootleaf.runtime import devices, memory
from rootleaf.settings.networks import parameter_count
from rootleaf.training.evaluation import NetworkRunner, log_probabilities_of, logits_of

_SLAB_SHARE = 1 / 16  # of the limit, for images that wait for their leaves
_MOST_SLAB_IMAGES = 8192
# A batch's activations, the compiler, and what Orbax holds while it reads.
_WORKING_BYTES = 500_000_000


class RootAndLeaves:
    """Images go through in slabs, so that a leaf is loaded and run for many at once."""

    def __init__(
        self,
        folder: RunFolder,
        record: Record,
        memory_limit_gb: float | None = None,
        batch_size: int | None = None,
    ) -> None:
        if memory_limit_gb is not None and not memory_limit_gb > 0:
            raise UserError(f"memory_limit_gb is {memory_limit_gb}, but must be more than 0.")
        assert record.taxonomy
        self.taxonomy, self._folder, self._config = record.taxonomy, folder, record.config
        self._root, self._leaf = record.network, record.leaf_network
        self._run_root = NetworkRunner(log_probabilities_of, self._root, batch_size)
        self._run_leaf = NetworkRunner(log_probabilities_of, self._leaf, batch_size)
        self.variables = self.on_devices = devices.replicate(folder.checkpoints.restore_model())
        leaves = self.taxonomy.groups_with_leaves
        self._stamps = {group: folder.leaf(group).checkpoints.latest_stamp() for group in leaves}
        memory.release()

        self._is_limited = memory_limit_gb is not None
        free = memory.available_bytes() / 2 + memory.process_bytes()
        self._limit = memory_limit_gb * 1e9 if memory_limit_gb else free
        image_bytes = 3 * decoder_for(record.config).image_size ** 2
        self.slab_images = min(
            math.ceil(self._limit * _SLAB_SHARE / image_bytes), _MOST_SLAB_IMAGES
        )

    @functools.cached_property
    def _leaf_bytes(self) -> int:
        return 4 * parameter_count(self._leaf, self._config.image_size)

    @property
    def weight_bytes(self) -> int:
        root = sum(value.nbytes for value in jax.tree.leaves(self.variables))
        return root + self._leaf_bytes * len(self.taxonomy.groups_with_leaves)

    def read_leaf(self, group: int) -> Variables:
        checkpoints = self._folder.leaf(group).checkpoints
        stamp = self._stamps[group]
        if stamp != checkpoints.latest_stamp():
            raise UserError(
                f"{self._folder.path} has trained on since it was loaded, so its leaves may no "
                "longer go with its root. Load it again."
            )
        if stamp is None:
            raise UserError(
                f"Leaf {group + 1} ({self.taxonomy.groups[group]}) of {self._folder.path} is not "
                "trained. Repeat the train command, or use the root alone: predict --level=group."
            )
        return checkpoints.restore_model(stamp[0])

    @functools.cached_property
    def _loaded_leaf(self) -> Callable[[int], Variables]:
        """Keep as many leaves as fit. One more is in memory, twice, while it is being loaded."""
        if devices.on_cpu():
            memory.release()
            taken = memory.process_bytes() + _WORKING_BYTES
            room = (self._limit * (1 - _SLAB_SHARE) - taken) / devices.count()
        else:
            room = min(self._limit, devices.memory_bytes()) / 2
        kept = int(room // self._leaf_bytes) - 2
        if kept < 0 and self._is_limited:
            needed = (self._limit - kept * self._leaf_bytes) / (1 - _SLAB_SHARE)
            raise UserError(
                f"The memory limit is {self._limit / 1e9:g} GB, but this hierarchy needs about "
                f"{math.ceil(needed / 1e8) / 10:g}. Raise it."
            )
        evicts = kept < len(self.taxonomy.groups_with_leaves)

        @functools.lru_cache(max(kept, 0))
        def load(group: int) -> Variables:
            if evicts:
                memory.release()
            return jax.block_until_ready(devices.replicate(self.read_leaf(group)))

        return load

    def group_scores(self, pixels: np.ndarray) -> np.ndarray:
        """Return log P(group), from the root alone."""
        return self._run_root(self.variables, pixels)[:, : len(self.taxonomy.groups)]

    def leaves_for(self, pixels: np.ndarray) -> Leaves:
        def run(group: int, rows: np.ndarray) -> np.ndarray:
            classes = len(self.taxonomy.members[group])
            if classes == 1:
                return np.zeros((len(rows), 1), np.float32)
            return self._run_leaf(self._loaded_leaf(group), pixels, rows)[:, :classes]

        return run

    def leaf_scores(self, group: int, pixels: np.ndarray) -> np.ndarray:
        return self.leaves_for(pixels)(group, np.arange(len(pixels)))

    def scores(self, pixels: np.ndarray) -> np.ndarray:
        """Return log P(class) for every class, which takes every leaf."""
        scores = self.group_scores(pixels)[:, self.taxonomy.group_of]
        for group in self.taxonomy.groups_with_leaves:
            scores[:, self.taxonomy.members[group]] += self.leaf_scores(group, pixels)
        return scores

    def best(self, pixels: np.ndarray, k: int, routed: bool) -> tuple[np.ndarray, ...]:
        """Return the `k` best labels, their scores, and every group's score."""
        group_scores = self.group_scores(pixels)
        search = Search(group_scores, self.taxonomy.members, self.leaves_for(pixels), k)
        search.route()
        if not routed:
            search.complete()
        return search.labels, search.scores, group_scores

    def deciding(self, label: int) -> tuple[Classifier, Variables, int]:
        """Return the network that has the last word on a class, its variables and its output."""
        group = int(self.taxonomy.group_of[label])
        if len(self.taxonomy.members[group]) == 1:
            return self._root, self.variables, group
        return self._leaf, self._loaded_leaf(group), int(self.taxonomy.place_in_group[label])

    def traced_groups(self, pixels: jax.Array) -> jax.Array:
        logits = logits_of(self._root, jax.device_get(self.variables), pixels)
        return jax.nn.softmax(jax.lax.slice_in_dim(logits, 0, len(self.taxonomy.groups), axis=1))

    def traced_leaf(self, group: int, pixels: jax.Array) -> jax.Array:
        classes = len(self.taxonomy.members[group])
        if classes == 1:
            return jnp.ones((pixels.shape[0], 1))
        logits = logits_of(self._leaf, self.read_leaf(group), pixels)
        return jax.nn.softmax(jax.lax.slice_in_dim(logits, 0, classes, axis=1))

    def traced(self, pixels: jax.Array) -> jax.Array:
        """Return the joint probabilities as one program, which runs every leaf."""
        taxonomy = self.taxonomy
        leaves = [self.traced_leaf(group, pixels) for group in range(len(taxonomy.groups))]
        within = jnp.concatenate(leaves, axis=1)[:, np.argsort(np.concatenate(taxonomy.members))]
        return self.traced_groups(pixels)[:, taxonomy.group_of] * within
