"""Taking one network from where its folder stands to the end of its task."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from flax import serialization
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.batching import Feed
from rootleaf.input_pipeline.listing import TEST, VALIDATION
from rootleaf.nets.classifier import Variables, without_heads
from rootleaf.runs.metrics_log import MetricsLog, Tally
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runtime import devices, hosts, memory
from rootleaf.training import memory_limit
from rootleaf.training.dispatching import Training
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.loop import Loop
from rootleaf.training.step import State
from rootleaf.training.task import Task


class Start(NamedTuple):
    """Variables from an earlier stage of the same run, such as another leaf."""

    variables: Callable[[], Variables]
    steps: str = ""  # how far that stage, and those behind it, have trained
    cut_short: bool = False  # whether max_steps stopped any of them


def _is_resident(task: Task, config: ConfigDict) -> bool:
    if hosts.count() > 1:
        return False
    if config.residence != "auto":
        return config.residence == "device"
    room = devices.resident_bytes()
    return task.data_bytes <= min(room, (config.memory_limit_gb or math.inf) * 1e9 / 20)


def _plan_memory(task: Task, parts: int | None, resident: bool) -> None:
    """Choose the form of the step. `parts` is how a checkpoint divided its batches."""
    config, has_batch_norm = task.learner.config, task.normalises_batches
    # Micro-batches are BatchNorm's batches, so then they are part of the run.
    fixed = parts if has_batch_norm else None
    if fixed and config.batch_size // fixed % devices.total():
        raise UserError(
            f"This run normalises {config.batch_size // fixed} images at a time, "
            f"which the {devices.total()} devices do not divide. Continue it on fewer."
        )
    learner, scored_together = task.learner, None
    if config.memory_limit_gb:
        data_bytes = task.data_bytes * resident
        learner = memory_limit.fit_to_limit(
            learner, task.argument_shapes, has_batch_norm, parts, data_bytes
        )
        scored_together = config.batch_size // learner.layout.micro_batches
    elif fixed and fixed > 1:
        learner = memory_limit.divided(learner, fixed)
    if has_batch_norm and learner.layout.micro_batches > 1:
        console.warn(
            f"BatchNorm sees {config.batch_size // learner.layout.micro_batches} images at a time, "
            f"not {config.batch_size}, so the updates differ from those of an unsplit run."
        )
    task.forms[parts] = learner, Evaluator(learner.network.clone(views=1), scored_together)


class Fitting:
    """`start` brings the earlier stage up to date. It is called only when that matters."""

    def __init__(
        self, task: Task, folder: ModelFolder, start: Callable[[], Start] | None = None
    ) -> None:
        self._task, self._folder, self._start = task, folder, start
        self._state: State | None = None
        self._scored_step = -1
        self._scores: dict[str, Evaluation] = {}
        self._resident = _is_resident(task, task.learner.config)

        folder.checkpoints.set_aside_damaged()
        self.tally = Tally(**hosts.from_leader(folder.read_progress))
        if start and self.tally.early_start and self.tally.early_start != start().steps:
            console.say(f"{folder.path} began from weights that have trained on, so starts again.")
            folder.checkpoints.clear()
            self.tally = Tally()
        # A signal may have put off the score of the last epoch.
        step = self.tally.step
        self._owes_score = self.tally.last_point < step and hosts.from_leader(
            lambda: not any(point["step"] == step for point in folder.read_metrics()[-1:])
        )

    @property
    def finished(self) -> bool:
        return self.tally.step >= self._task.stop and not self._owes_score

    def as_start(self) -> Start:
        """Return the trained backbone, for a later stage to begin from."""
        checkpoints, tally = self._folder.checkpoints, self.tally
        return Start(
            lambda: without_heads(checkpoints.restore_model()),
            f"{tally.early_start} {tally.step}",
            bool(tally.early_start) or tally.step < self._task.end,
        )

    def _prepare(self) -> State:
        task, tally = self._task, self.tally
        parts = tally.micro_batches if tally.step else None
        if parts not in task.forms:
            _plan_memory(task, parts, self._resident)
        task.learner, self._evaluator = task.forms[parts]
        tally.micro_batches = task.learner.layout.micro_batches
        if tally.step:
            restore, shapes = self._folder.checkpoints.restore_training, task.state_shapes
            saved = hosts.from_leader(lambda: serialization.to_state_dict(restore(shapes)))
            return devices.replicate(serialization.from_state_dict(shapes, saved))
        start = self._start() if self._start else Start(dict)
        tally.early_start = start.steps if start.cut_short else ""
        return devices.replicate(task.first_state(start.variables()))

    def _trained(self, state: State) -> Variables:
        """The work of scoring and saving is done once for each step."""
        if self._scored_step != int(state.step):
            self._variables, self._scores = self._task.trained(state), {}
            self._scored_step = int(state.step)  # last, since a signal may abandon the work
        return self._variables

    def _score(self, state: State, *preferred: str) -> Evaluation | None:
        split = self._task.dataset.first_of(*preferred)
        if split is None:
            return None
        variables = self._trained(state)
        if split not in self._scores:
            task = self._task
            score = self._evaluator(variables, task.dataset, split)
            if task.learner.config.reestimate_batch_norm == "true" and task.normalises_batches:
                running = variables | {"batch_stats": state.batch_stats}
                before = self._evaluator(running, task.dataset, split).top1
                score = dataclasses.replace(score, top1_before_reestimation=before)
            self._scores[split] = score
        return self._scores[split]

    def _save(self, state: State, tally: Tally) -> None:
        model = self._task.whole_model(self._trained(state))
        if hosts.is_leader():
            self._folder.checkpoints.save(state, model, dataclasses.asdict(tally))

    def run(self) -> Training[None]:
        """Train, from the folder's checkpoint if it has one."""
        if self.finished:
            return
        state, task, tally = self._prepare(), self._task, self.tally
        learner, config = task.learner, task.learner.config
        console.say(f"{'Resuming from' if tally.step else 'Starting at'} step {tally.step:,}")
        threads = 2 if config.memory_limit_gb else min(os.cpu_count() or 1, 16)
        feed = Feed(
            task.dataset,
            learner.layout,
            task.seed,
            devices.mesh(),
            resident=self._resident,
            threads=threads,
            own=devices.own(),
        )
        if config.memory_limit_gb:
            # A dispatch of no steps compiles, so that memory is free again before the first step.
            state, _ = learner.run_steps(
                state, task.orders._replace(steps=np.int32(0)), next(feed.blocks(0, range(1)))
            )
            memory.release()
        log = MetricsLog(
            self._folder.metrics,
            self._folder.curves,
            tally,
            batch_size=config.batch_size,
            steps_per_epoch=feed.steps_per_epoch,
            every_steps=config.log_every_steps,
        )
        with contextlib.closing(log):
            self._state = yield from Loop(
                learner,
                feed,
                task.orders,
                log,
                lambda state: self._score(state, VALIDATION, TEST),
                self._save,
            ).run(state, task.stop)

    def final_score(self) -> Evaluation | None:
        """Score the test split, or else the validation split. Only this has every test view."""
        state, task = self._state or self._prepare(), self._task
        split = task.dataset.first_of(TEST, VALIDATION)
        if split and task.whole_network.views > 1:
            evaluator = Evaluator(task.whole_network, self._evaluator.batch_size)
            return evaluator(task.whole_model(self._trained(state)), task.images, split)
        return self._score(state, TEST, VALIDATION)
