"""An experiment: everything that training one network takes, resolved once from a config."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from rootleaf.input_pipeline.augmentation import augmentation_for
from rootleaf.input_pipeline.batching import INIT, STEP, Layout, stream_key
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.mixing import Mixing
from rootleaf.input_pipeline.scaling import Scaling, fit_scaling, some_scaled
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runtime import devices
from rootleaf.settings import parts
from rootleaf.training.checks import check_learner, check_loss, check_optimizer
from rootleaf.training.losses import Loss, cross_entropy, with_label_smoothing
from rootleaf.training.optimizer import constrain, make_optimizer
from rootleaf.training.schedules import make_schedule
from rootleaf.training.step import Hyperparameters, Learner, SupervisedLearner

_BLOCK_BYTES = 8_000_000
_LONGEST_BLOCK_STEPS = 100


class WarmStart(NamedTuple):
    """Variables from a network that the same run trains earlier, such as another leaf."""

    variables: Callable[[], Variables]
    steps: str  # how far that network, and those that it began from, have trained
    unfinished: bool  # whether max_steps stopped any of them


def overlaid(variables: Variables, top: Variables) -> Variables:
    flat = traverse_util.flatten_dict(variables) | traverse_util.flatten_dict(top)
    return traverse_util.unflatten_dict(flat)


def random_variables(experiment: "Experiment") -> Variables:
    learner = experiment.learner
    assert isinstance(learner, SupervisedLearner)
    drawn = jax.jit(learner.initial_variables)(stream_key(experiment.seed, INIT))
    fitted = learner.network.backbone.fitted_params(
        lambda: some_scaled(experiment.dataset, experiment.scaling)
    )
    return overlaid(drawn, {"params": {"backbone": fitted}})


def last_steps(config: ConfigDict, epochs: int, images: int, batch_size: int) -> tuple[int, int]:
    """Return the step at which a network's schedule ends, and that at which it stops for now."""
    total = epochs * Layout(batch_size).steps_for(images)
    return total, min(total, config.max_steps or total)


def class_weights(kind: str, dataset: Dataset) -> np.ndarray:
    """Balanced weights give each class an equal share of the loss, and average 1 over images."""
    counts = np.bincount(dataset.labels[dataset.splits[TRAIN]], minlength=len(dataset.classes))
    weights = counts.mean() / np.maximum(counts, 1) if kind == "balanced" else np.ones(len(counts))
    return weights.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """Experiments that share a learner share its compiled programs."""

    config: ConfigDict
    folder: ModelFolder
    learner: Learner  # the network, loss, optimiser and augmentation
    dataset: Dataset
    scaling: Scaling
    outputs: int  # of the head, which may have more than there are classes
    seed: int
    epochs: int
    learning_rate: float
    initial_variables: Callable[["Experiment"], Variables] = random_variables
    # Trains an earlier network if need be. Its variables then replace the initial ones.
    warm_start: Callable[[], WarmStart] | None = None
    # Makes the model that is saved from the variables that were trained.
    to_model: Callable[[Variables], Variables] = dict
    fingerprint: str = ""  # of the data, to save with it, if run.json describes other data

    @property
    def steps_per_epoch(self) -> int:
        return self.learner.layout.steps_for(len(self.dataset.splits[TRAIN]))

    @property
    def _last_steps(self) -> tuple[int, int]:
        images = len(self.dataset.splits[TRAIN])
        return last_steps(self.config, self.epochs, images, self.learner.layout.batch_size)

    @property
    def total_steps(self) -> int:
        return self._last_steps[0]

    @property
    def stop(self) -> int:
        return self._last_steps[1]

    @property
    def data_bytes(self) -> int:
        rows = self.dataset.splits[TRAIN]
        return len(rows) * self.dataset.read(rows[:1]).nbytes

    @functools.cached_property
    def hyperparameters(self) -> Hyperparameters:
        weights = np.zeros(self.outputs, np.float32)
        if self.outputs:
            own = class_weights(self.config.class_weights, self.dataset)
            weights[: len(own)] = own
        values = Hyperparameters(
            stream_key(self.seed, STEP),
            self.scaling,
            weights,
            np.int32(self.steps_per_epoch),
            np.int32(self.epochs),
            np.float32(self.learning_rate),
        )
        return devices.replicate(values, self.learner.layout.devices)


def block_steps(batch_size: int, dataset: Dataset) -> int:
    """Choose how many steps' batches go to the device at once. The blocks share an epoch evenly."""
    rows = dataset.splits[TRAIN]
    fitting = _BLOCK_BYTES * devices.total() // (batch_size * dataset.read(rows[:1]).nbytes)
    steps_per_epoch = Layout(batch_size).steps_for(len(rows))
    blocks = math.ceil(steps_per_epoch / min(max(fitting, 1), _LONGEST_BLOCK_STEPS))
    return math.ceil(steps_per_epoch / blocks)


def loss_for(config: ConfigDict) -> Loss:
    loss = parts.find("loss", config.loss) if config.loss else cross_entropy
    check_loss(loss)
    return with_label_smoothing(loss, config.label_smoothing) if config.label_smoothing else loss


def make_learner(
    config: ConfigDict, network: Classifier, dataset: Dataset, loss: Loss | None = None
) -> SupervisedLearner:
    augment, optimizer = config.augment, config.optimizer
    extra = parts.find("augment.extra", augment.extra) if augment.extra else None
    custom = (
        parts.find("optimizer.name", optimizer.name) if parts.is_custom(optimizer.name) else None
    )
    # On a CPU, the gradient of a stock convolution is some 30 times slower inside a loop.
    one_step_per_dispatch = network.backbone.stock_layers and devices.on_cpu()
    steps = 1 if one_step_per_dispatch else block_steps(config.batch_size, dataset)
    learner = SupervisedLearner(
        layout=Layout(config.batch_size, devices.total(), block_steps=steps),
        input_shape=dataset.input_shape,
        runs_whole_blocks=one_step_per_dispatch or not devices.on_cpu(),
        network=network,
        loss=loss or loss_for(config),
        optimizer=functools.partial(make_optimizer, optimizer, custom),
        schedule=functools.partial(make_schedule, config.schedule),
        constrain=functools.partial(constrain, optimizer.max_norm, optimizer.max_norm_per_filter),
        augmentation=augmentation_for(config),
        mixing=Mixing(augment.mixup, augment.cutmix, augment.cutout, extra),
        dtype=devices.compute_dtype(config.precision),
        ema_decay=config.ema_decay,
        log_gradient_norms=config.log_gradient_norms,
    )
    check_learner(learner)
    if optimizer.name not in ("adam", "sgd", "muon"):
        check_optimizer(learner)
    return learner


def make_experiment(
    config: ConfigDict,
    folder: ModelFolder,
    learner: SupervisedLearner,
    dataset: Dataset,
    scaling: Scaling | None = None,
) -> Experiment:
    """Return the experiment that trains from random weights. Methods replace parts of it."""
    return Experiment(
        config,
        folder,
        learner,
        dataset,
        scaling or fit_scaling(config.preprocess.scaling, dataset),
        learner.network.classes,
        config.seed,
        config.epochs,
        config.optimizer.learning_rate,
    )
