"""The model that a training state amounts to, and its scores."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.nets.classifier import MASKED_LOGIT, Variables
from rootleaf.runtime import devices
from rootleaf.training.evaluation import Evaluation
from rootleaf.training.experiment import Experiment, overlaid
from rootleaf.training.step import Learner, SupervisedLearner, TrainState

_SETTLED_STEPS = 1000  # by then under 0.01% of a running average is its starting value
_REESTIMATION_IMAGES = 512


def _measured_statistics(
    experiment: Experiment, learner: SupervisedLearner, variables: Variables
) -> Any:
    """Average BatchNorm's statistics over some training images, with the present weights."""
    layout, rows = learner.layout, experiment.dataset.splits[TRAIN]
    size = layout.batch_size // layout.micro_batches
    batches = np.resize(rows, (math.ceil(min(len(rows), _REESTIMATION_IMAGES) / size), size))
    measured = []
    for batch in batches:
        own = batch.reshape(layout.devices, -1)[devices.own()]
        images = experiment.dataset.read(own.ravel()).reshape(*own.shape, *learner.input_shape)
        stats = learner.measure_statistics(variables, experiment.hyperparameters.scaling, images)
        measured.append(jax.device_get(stats))
    return jax.tree.map(lambda *values: np.mean(values, axis=0), *measured)


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    experiment: Experiment
    learner: Learner
    variables: Variables
    running_stats: Any = None  # BatchNorm's averages, if they are to be scored too
    _scores: dict[str, Evaluation] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_state(
        cls, experiment: Experiment, learner: Learner, state: TrainState
    ) -> "TrainedModel":
        variables = dict(state.ema) or {"params": state.params, "batch_stats": state.batch_stats}
        running_stats = None
        if isinstance(learner, SupervisedLearner) and learner.normalises_batches:
            mode = experiment.config.reestimate_batch_norm
            if mode == "true":
                running_stats = variables["batch_stats"]
            if mode == "true" or (mode == "auto" and int(state.step) < _SETTLED_STEPS):
                variables["batch_stats"] = _measured_statistics(experiment, learner, variables)
        classes = len(experiment.dataset.classes)
        if experiment.outputs > classes:
            bias = np.array(variables["params"]["head"]["bias"])
            bias[classes:] = MASKED_LOGIT
            variables = variables | {
                "params": overlaid(variables["params"], {"head": {"bias": bias}})
            }
        return cls(experiment, learner, variables | {"scaling": experiment.scaling}, running_stats)

    def on_host(self) -> "TrainedModel":
        """Return a copy that outlives the state, whose memory the next step takes over."""
        variables = jax.tree.map(np.array, self.variables)
        return TrainedModel(self.experiment, self.learner, variables)

    def score(self, *preferred: str) -> Evaluation | None:
        """Score the first of these splits that the data has, with one view of each image."""
        dataset = self.experiment.dataset
        split = dataset.first_of(*preferred)
        if split is None:
            return None
        if split not in self._scores:
            assert isinstance(self.learner, SupervisedLearner)
            evaluator = self.learner.evaluator
            score = evaluator(self.variables, dataset, split)
            if self.running_stats:
                before = evaluator(
                    self.variables | {"batch_stats": self.running_stats}, dataset, split
                )
                score = dataclasses.replace(score, top1_before_reestimation=before.top1)
            self._scores[split] = score
        return self._scores[split]
