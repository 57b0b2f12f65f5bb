"""How long an experiment's steps take on this machine."""

import time

import jax
import numpy as np

from rootleaf.input_pipeline.batching import Feed
from rootleaf.runtime import devices
from rootleaf.training.experiment import Experiment

_TIMED_SECONDS = 1.0


def seconds_per_step(experiment: Experiment) -> float:
    """Time real steps, which are thrown away. The run then finds its program compiled."""
    learner, variables = experiment.learner, experiment.initial_variables(experiment)
    feed = Feed(experiment.dataset, learner.layout, experiment.seed, resident=False)
    block, _ = next(feed.blocks(0, 1))
    longest = learner.layout.block_steps
    steps = 0  # the first dispatch only compiles
    while True:
        state = jax.block_until_ready(devices.replicate(jax.jit(learner.create_state)(variables)))
        settings = experiment.hyperparameters, np.int32(steps)
        start = time.perf_counter()
        jax.block_until_ready(learner.train_steps([state], [settings], [block]))
        seconds = time.perf_counter() - start
        if steps and (seconds > _TIMED_SECONDS or steps == longest):
            return seconds / steps
        steps = longest if learner.runs_whole_blocks else min(max(4 * steps, 1), longest)
