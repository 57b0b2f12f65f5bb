"""How long a task's steps take on this machine."""

import time

import jax
import numpy as np

from rootleaf.input_pipeline.batching import Feed
from rootleaf.runtime import devices
from rootleaf.training.task import Task

_TIMED_SECONDS = 1.0


def seconds_per_step(task: Task) -> float:
    """Time real steps, which are thrown away. The run then finds its program compiled."""
    learner = task.learner
    feed = Feed(task.dataset, learner.layout, task.seed, devices.mesh(), resident=False)
    block, state = next(feed.blocks(0, range(1))), devices.replicate(task.first_state())
    steps = 0  # the first dispatch only compiles
    while True:
        start = time.perf_counter()
        orders = task.orders._replace(steps=np.int32(steps))
        state, _ = jax.block_until_ready(learner.run_steps(state, orders, block))
        seconds = time.perf_counter() - start
        if steps and (seconds > _TIMED_SECONDS or steps == learner.layout.block_steps):
            return seconds / steps
        steps = min(max(4 * steps, 1), learner.layout.block_steps)
