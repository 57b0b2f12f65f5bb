"""What a config asks to be learned from a data set, and the model that a state amounts to."""

import copy
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.batching import INIT, STEP, Block, Layout, stream_key
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.scaling import (
    Scaling,
    fit_embedding_scaling,
    fit_scaling,
    some_scaled,
)
from rootleaf.methods.finetune import frozen
from rootleaf.nets.classifier import Classifier, Precomputed, Variables
from rootleaf.runtime import devices
from rootleaf.settings.networks import shapes_of
from rootleaf.training.evaluation import Evaluator, group_numbers
from rootleaf.training.optimizer import Pace
from rootleaf.training.step import Learner, Orders, State

_BLOCK_BYTES = 8_000_000
_LONGEST_BLOCK_STEPS = 50
_SETTLED_STEPS = 1000  # by then under 0.01% of a running average is its starting value
_REESTIMATION_IMAGES = 512
_MASKING_BIAS = -1e9  # such an output has no probability, and so no gradient


def class_weights(kind: str, dataset: Dataset) -> np.ndarray:
    """Balanced weights give each class an equal share of the loss, and average 1 over images."""
    counts = np.bincount(dataset.labels[dataset.splits[TRAIN]], minlength=len(dataset.classes))
    weights = counts.mean() / counts if kind == "balanced" else np.ones(len(counts))
    return weights.astype(np.float32)


def last_steps(config: ConfigDict, epochs: int, examples: int) -> tuple[int, int]:
    """Return the step at which a network's schedule ends, and that at which it stops for now."""
    end = epochs * Layout(config.batch_size).steps_for(examples)
    return end, min(end, config.max_steps or end)


def _block_steps(batch_size: int, example_bytes: int, examples: int) -> int:
    fitting = max(_BLOCK_BYTES * devices.total() // (batch_size * example_bytes), 1)
    return min(fitting, _LONGEST_BLOCK_STEPS, math.ceil(examples / batch_size))


def _overlaid(variables: Variables, top: Variables) -> Variables:
    flat = traverse_util.flatten_dict(variables) | traverse_util.flatten_dict(top)
    return traverse_util.unflatten_dict(flat)


class Task:
    """`backbone` holds pretrained variables, with their scaling and without a head."""

    def __init__(
        self,
        config: ConfigDict,
        network: Classifier,
        dataset: Dataset,
        backbone: Variables | None = None,
        scaling: Scaling | None = None,
    ) -> None:
        self._backbone = backbone
        self.whole_network, self.images = network, dataset  # even if the learner has only a head
        self._frozen = backbone if config.freeze == "true" else None
        augmentation = Augmentation(**config.augment, crop=network.crop)
        dtype = devices.compute_dtype(config.precision)
        if self._frozen:
            dataset = frozen.embed(network, self._frozen, dataset, config)
            network = network.clone(backbone=Precomputed(), crop=0)
            augmentation, dtype = Augmentation(), jnp.dtype(jnp.float32)
            scaling = fit_embedding_scaling(dataset)
        elif backbone:
            # Statistics from a few of the user's photos cost more accuracy than tuning gains.
            network, scaling = network.with_backbone(fixed_statistics=True), backbone["scaling"]
        self.scaling = scaling or fit_scaling(config.preprocess.scaling, dataset)

        self._example = dataset.read(dataset.splits[TRAIN][:1])[0]
        steps = _block_steps(config.batch_size, self._example.nbytes, len(dataset.splits[TRAIN]))
        layout = Layout(config.batch_size, devices.total(), block_steps=steps)
        self.learner = Learner(network, config, layout, dataset.input_shape, augmentation, dtype)
        self.state_shapes = jax.eval_shape(
            self.learner.first_state, shapes_of(network, dataset.input_shape)
        )
        self.normalises_batches = bool(self.state_shapes.batch_stats) and backbone is None
        # Compiled forms, which `sibling` shares: by how a checkpoint divided its batches.
        self.forms: dict[int | None, tuple[Learner, Evaluator]] = {}
        self._assign(dataset, config.seed, config.epochs, config.optimizer.learning_rate)

    def _assign(self, dataset: Dataset, seed: int, epochs: int, learning_rate: float) -> None:
        config, outputs = self.learner.config, self.learner.network.classes
        self.dataset, self.seed = dataset, seed
        examples = len(dataset.splits[TRAIN])
        self.data_bytes = examples * self._example.nbytes
        per_epoch = self.learner.layout.steps_for(examples)
        self.end, self.stop = last_steps(config, epochs, examples)
        weights = class_weights(config.class_weights, dataset)
        orders = Orders(
            np.int32(0),
            stream_key(seed, STEP),
            self.scaling,
            np.pad(weights, (0, outputs - len(weights))),
            group_numbers(dataset, outputs),
            Pace(np.int32(per_epoch), np.int32(epochs), np.float32(learning_rate)),
        )
        self.orders = devices.replicate(orders)

    def sibling(self, dataset: Dataset, seed: int, epochs: int, learning_rate: float) -> "Task":
        """Return a task for the same network, and so the same compiled programs, on other data."""
        task = copy.copy(self)
        task._assign(dataset, seed, epochs, learning_rate)
        return task

    def argument_shapes(self, learner: Learner) -> tuple[State, Orders, Block]:
        slots = learner.layout.indices(np.zeros(1, np.int8), 0)[devices.own()].shape
        inputs = jax.ShapeDtypeStruct((*slots, self._example.size), self._example.dtype)
        return self.state_shapes, self.orders, Block(inputs, jax.ShapeDtypeStruct(slots, jnp.int32))

    def _first_variables(self) -> Variables:
        learner, backbone = self.learner, self._backbone
        if backbone is None:
            example = jax.ShapeDtypeStruct((1, *learner.input_shape), jnp.float32)
            key = stream_key(self.seed, INIT)
            drawn = dict(learner.network.lazy_init(key, example, train=False))
            fitted = learner.network.backbone.fitted_params(
                lambda: some_scaled(self.dataset, self.scaling)
            )
            return _overlaid(drawn, {"params": {"backbone": fitted}})
        heads = {k: v for k, v in self.state_shapes.params.items() if k != "backbone"}
        variables = {"params": jax.tree.map(jnp.zeros_like, heads)}
        if self._frozen:
            return variables
        some = frozen.some_of_each_class(self.dataset)
        head = frozen.nearest_mean_head(
            frozen.embed(learner.network, backbone, some, learner.config)
        )
        for name, value in head.items():
            zeros = variables["params"]["head"][name]
            variables["params"]["head"][name] = zeros.at[..., : value.shape[-1]].set(value)
        return _overlaid(variables, backbone)

    def first_state(self, given: Variables | None = None) -> State:
        """Return the state at step 0, with any `given` variables in place of fresh ones."""
        variables = _overlaid(self._first_variables(), given or {})
        head, classes = variables["params"]["head"], len(self.dataset.classes)
        head["bias"] = np.where(np.arange(len(head["bias"])) < classes, head["bias"], _MASKING_BIAS)
        return self.learner.first_state(variables)

    def _measured_statistics(self, state: State) -> Any:
        """Average BatchNorm's statistics over some training images, with the present weights."""
        layout, rows = self.learner.layout, self.dataset.splits[TRAIN]
        size = layout.batch_size // layout.micro_batches
        batches = np.resize(rows, (math.ceil(min(len(rows), _REESTIMATION_IMAGES) / size), size))
        measured = []
        for batch in batches:
            own = batch.reshape(layout.devices, -1)[devices.own()]
            inputs = self.dataset.read(own.ravel()).reshape(*own.shape, *self._example.shape)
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
        return frozen.attach_heads(self._frozen, trained) if self._frozen else trained
