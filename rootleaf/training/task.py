"""What a config asks to be learned from a data set, and the model that a state amounts to."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.batching import INIT, STEP, Block, Layout, stream_key
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.scaling import fit_embedding_scaling, fit_scaling
from rootleaf.nets.classifier import Classifier, Precomputed, Variables
from rootleaf.training import devices, frozen
from rootleaf.training.step import Learner, Orders, State

_BLOCK_BYTES = 8_000_000
_LONGEST_BLOCK_STEPS = 50
_SETTLED_STEPS = 1000  # by then under 0.01% of a running average is its starting value
_REESTIMATION_IMAGES = 512


def shapes_of(network: Classifier, input_shape: tuple[int, ...]) -> Variables:
    example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    return jax.eval_shape(functools.partial(network.init, train=False), jax.random.key(0), example)


def class_weights(kind: str, dataset: Dataset) -> np.ndarray:
    """Balanced weights give each class an equal share of the loss, and average 1 over images."""
    counts = np.bincount(dataset.labels[dataset.splits[TRAIN]], minlength=len(dataset.classes))
    weights = counts.mean() / counts if kind == "balanced" else np.ones(len(counts))
    return weights.astype(np.float32)


class Task:
    """`backbone` holds pretrained variables, with their scaling and without a head."""

    def __init__(
        self, config: ConfigDict, network: Classifier, dataset: Dataset, backbone: Variables | None
    ) -> None:
        self._frozen = backbone if config.freeze == "true" else None
        augmentation, dtype = (
            Augmentation(**config.augment),
            devices.compute_dtype(config.precision),
        )
        if self._frozen:
            dataset = frozen.embed(network, self._frozen, dataset, config)
            network = Classifier(Precomputed(), network.classes)
            augmentation, dtype = Augmentation(), jnp.dtype(jnp.float32)
            self.scaling = fit_embedding_scaling(dataset)
        elif backbone:
            # Statistics from a few of the user's photos cost more accuracy than tuning gains.
            network, self.scaling = (
                network.with_backbone(fixed_statistics=True),
                backbone["scaling"],
            )
        else:
            self.scaling = fit_scaling(config.preprocess.scaling, dataset)

        self.dataset = dataset
        self._example = dataset.read(dataset.splits[TRAIN][:1])[0]
        examples = len(dataset.splits[TRAIN])
        self.data_bytes = examples * self._example.nbytes
        fitting = max(
            _BLOCK_BYTES * devices.count() // (config.batch_size * self._example.nbytes), 1
        )
        block_steps = min(fitting, _LONGEST_BLOCK_STEPS, math.ceil(examples / config.batch_size))
        layout = Layout(examples, config.batch_size, devices.count(), block_steps=block_steps)
        self.learner = Learner(network, config, layout, dataset.input_shape, augmentation, dtype)
        self.state_shapes = jax.eval_shape(
            self.learner.first_state, shapes_of(network, dataset.input_shape)
        )
        self.normalises_batches = bool(self.state_shapes.batch_stats) and backbone is None
        weights = class_weights(config.class_weights, dataset)
        orders = Orders(np.int32(0), stream_key(config.seed, STEP), self.scaling, weights)
        self.orders = devices.replicate(orders)

    def argument_shapes(self, learner: Learner) -> tuple[State, Orders, Block]:
        layout = learner.layout
        slots = layout.indices(np.zeros(layout.examples, np.int8), 0).shape
        inputs = jax.ShapeDtypeStruct((*slots, self._example.size), self._example.dtype)
        return self.state_shapes, self.orders, Block(inputs, jax.ShapeDtypeStruct(slots, jnp.int32))

    def first_state(self, backbone: Variables | None) -> State:
        learner = self.learner
        if backbone is None:
            example = jax.ShapeDtypeStruct((1, *learner.input_shape), jnp.float32)
            key = stream_key(learner.config.seed, INIT)
            return learner.first_state(dict(learner.network.lazy_init(key, example, train=False)))
        if self._frozen:
            return learner.first_state(
                {"params": jax.tree.map(jnp.zeros_like, self.state_shapes.params)}
            )
        embedded = frozen.embed(learner.network, backbone, self.dataset, learner.config)
        params = backbone["params"] | {"head": frozen.nearest_mean_head(embedded)}
        return learner.first_state(backbone | {"params": params})

    def _measured_statistics(self, state: State) -> Any:
        """Average BatchNorm's statistics over some training images, with the present weights."""
        layout, rows = self.learner.layout, self.dataset.splits[TRAIN]
        size = layout.batch_size // layout.micro_batches
        batches = np.resize(rows, (math.ceil(min(len(rows), _REESTIMATION_IMAGES) / size), size))
        measured = []
        for batch in batches:
            inputs = self.dataset.read(batch).reshape(layout.devices, -1, *self._example.shape)
            stats = self.learner.measure_statistics(state, self.orders.scaling, inputs)
            measured.append(jax.device_get(stats))
        return jax.tree.map(lambda *values: np.mean(values, axis=0), *measured)

    def trained(self, state: State) -> Variables:
        """Return the variables with which the learner's network is scored."""
        mode, stats = self.learner.config.reestimate_batch_norm, state.batch_stats
        wanted = mode == "true" or (mode == "auto" and int(state.step) < _SETTLED_STEPS)
        if wanted and self.normalises_batches:
            stats = self._measured_statistics(state)
        return {"params": state.params, "batch_stats": stats, "scaling": self.scaling}

    def whole_model(self, trained: Variables) -> Variables:
        return frozen.attach_head(self._frozen, trained) if self._frozen else trained
