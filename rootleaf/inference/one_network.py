"""Running a flat or shared-trunk model, with the methods of `RootAndLeaves`."""

import functools

import jax
import numpy as np

from rootleaf.inference.search import best_columns
from rootleaf.input_pipeline.dataset import decoder_for
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runs.run_folder import Record, RunFolder
from rootleaf.runtime import devices
from rootleaf.training.evaluation import (
    NetworkRunner,
    batch_size_for,
    log_probabilities_of,
    logits_of,
)

_SLAB_BATCHES = 8


class OneNetwork:
    def __init__(self, folder: RunFolder, record: Record) -> None:
        self.taxonomy, self._network = record.taxonomy, record.network
        self.variables = folder.checkpoints.restore_model()
        self._run = NetworkRunner(log_probabilities_of, self._network)
        side = decoder_for(record.config).image_size
        self.slab_images = _SLAB_BATCHES * batch_size_for((side, side, 3), 2**20)
        self.weight_bytes = sum(value.nbytes for value in jax.tree.leaves(self.variables))

    @functools.cached_property
    def on_devices(self) -> Variables:
        return devices.replicate(self.variables)

    def scores(self, pixels: np.ndarray) -> np.ndarray:
        return self._run(self.on_devices, pixels)

    def _by_group(self, scores: np.ndarray) -> np.ndarray:
        assert self.taxonomy
        members = self.taxonomy.members
        starts = np.cumsum([0, *map(len, members[:-1])])
        sums = np.add.reduceat(np.exp(scores[:, np.concatenate(members)], dtype=float), starts, 1)
        return np.log(np.maximum(sums, np.finfo(float).tiny)).astype(np.float32)

    def group_scores(self, pixels: np.ndarray) -> np.ndarray:
        return self._by_group(self.scores(pixels))

    def best(self, pixels: np.ndarray, k: int, routed: bool) -> tuple[np.ndarray, ...]:
        scores = self.scores(pixels)
        group_scores = self._by_group(scores) if self.taxonomy else scores[:, :0]
        if routed and self.taxonomy:
            scores[self.taxonomy.group_of != group_scores.argmax(1)[:, None]] = -np.inf
        labels = best_columns(scores, k)
        best = np.take_along_axis(scores, labels, 1)
        return np.where(best == -np.inf, -1, labels), best, group_scores

    def deciding(self, label: int) -> tuple[Classifier, Variables, int]:
        return self._network, self.on_devices, label

    def traced(self, pixels: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits_of(self._network, self.variables, pixels))

    def traced_groups(self, pixels: jax.Array) -> jax.Array:
        assert self.taxonomy
        inside = self.taxonomy.group_of[:, None] == np.arange(len(self.taxonomy.groups))
        return self.traced(pixels) @ inside.astype(np.float32)

    def traced_leaf(self, group: int, pixels: jax.Array) -> jax.Array:
        assert self.taxonomy
        logits = logits_of(self._network, self.variables, pixels)
        return jax.nn.softmax(logits[:, self.taxonomy.members[group]])

    def leaf_scores(self, group: int, pixels: np.ndarray) -> np.ndarray:
        assert self.taxonomy
        return np.asarray(jax.nn.log_softmax(self.scores(pixels)[:, self.taxonomy.members[group]]))
