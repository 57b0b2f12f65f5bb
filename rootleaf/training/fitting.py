"""Taking a run folder from where it stands to the end of its recipe."""

import contextlib
import dataclasses
import math
import os

import jax
import numpy as np
from ml_collections import ConfigDict

from rootleaf import console, nets
from rootleaf.errors import UserError
from rootleaf.input_pipeline.batching import Feed
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TEST, VALIDATION
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.training import devices, memory
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.loop import Loop
from rootleaf.training.metrics_log import MetricsLog, Tally
from rootleaf.training.run_folder import Record, RunFolder
from rootleaf.training.step import State
from rootleaf.training.task import Task, shapes_of


def _announce(network: Classifier, dataset: Dataset, config: ConfigDict) -> None:
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.splits.items())
    console.say(f"Data: {dataset.source}, {len(dataset.classes):,} classes; {counts}")
    if len(dataset.splits) == 1:
        console.warn("No image is held out, so there will be no score.")
    params = shapes_of(network, dataset.input_shape)["params"]
    total = sum(math.prod(value.shape) for value in jax.tree.leaves(params))
    start = f", from {config.weights}" if config.weights else ""
    start += ", training only the head" if config.freeze == "true" else ""
    console.say(
        f"Network: {config.model.name}, {total:,} parameters, {config.image_size} px{start}"
    )


def _is_resident(task: Task, config: ConfigDict) -> bool:
    if config.residence != "auto":
        return config.residence == "device"
    room = devices.resident_bytes()
    return task.data_bytes <= min(room, (config.memory_limit_gb or math.inf) * 1e9 / 20)


def _plan_memory(task: Task, config: ConfigDict, earlier: Record | None, resident: bool) -> None:
    has_batch_norm = task.normalises_batches
    parts = earlier.micro_batches if earlier else None
    # Micro-batches are BatchNorm's batches, so then they are part of the run.
    fixed = parts if has_batch_norm else None
    if fixed and config.batch_size // fixed % devices.count():
        raise UserError(
            f"This run normalises {config.batch_size // fixed} images at a time, "
            f"which the {devices.count()} devices do not divide. Continue it on fewer."
        )
    if config.memory_limit_gb:
        data_bytes = task.data_bytes * resident
        task.learner = memory.fit_to_limit(
            task.learner, task.argument_shapes, has_batch_norm, parts, data_bytes
        )
    elif fixed:
        task.learner = memory.divided(task.learner, fixed)
    if has_batch_norm and (parts := task.learner.layout.micro_batches) > 1:
        console.warn(
            f"BatchNorm sees {config.batch_size // parts} images at a time, not "
            f"{config.batch_size}, so the updates differ from those of an unsplit run."
        )


class _Scorer:
    """Scores and saves states, doing the work for each step only once."""

    def __init__(self, task: Task, folder: RunFolder) -> None:
        self._task, self._folder = task, folder
        layout = task.learner.layout
        limited = task.learner.config.memory_limit_gb
        size = layout.batch_size // layout.micro_batches if limited else None
        self._evaluator = Evaluator(task.learner.network, size)
        self._step = -1
        self._scores: dict[str, Evaluation] = {}

    def _trained(self, state: State) -> Variables:
        if self._step != int(state.step):
            self._step, self._scores = int(state.step), {}
            self._variables = self._task.trained(state)
        return self._variables

    def score(self, state: State, *preferred: str) -> Evaluation | None:
        split = self._task.dataset.first_of(*preferred)
        if split is None:
            return None
        variables = self._trained(state)
        if split not in self._scores:
            self._scores[split] = self._evaluator(variables, self._task.dataset, split)
        return self._scores[split]

    def save(self, state: State, tally: Tally) -> None:
        model = self._task.whole_model(self._trained(state))
        self._folder.checkpoints.save(state, model, dataclasses.asdict(tally))


def fit(
    recipe: str,
    config: ConfigDict,
    dataset: Dataset,
    folder: RunFolder,
    earlier: Record | None,
    backbone: Variables | None,
) -> Evaluation | None:
    """Train, from the folder's checkpoint if it has one, and score the test or validation split."""
    network = nets.build(config.model, len(dataset.classes))
    _announce(network, dataset, config)
    task = Task(config, network, dataset, backbone)
    resident = _is_resident(task, config)
    resuming = folder.checkpoints.latest_step() is not None
    _plan_memory(task, config, earlier if resuming else None, resident)
    learner, layout = task.learner, task.learner.layout

    if resuming:
        state = folder.checkpoints.restore_training(task.state_shapes)
        tally = Tally(**folder.checkpoints.restore_progress())
    else:
        state, tally = task.first_state(backbone), Tally()
    state = devices.replicate(state)
    end = config.epochs * layout.steps_per_epoch
    stop = min(end, config.max_steps or end)
    scorer = _Scorer(task, folder)

    if tally.step >= stop:
        console.say(f"The run is already at step {tally.step:,}; there is nothing to train.")
        if tally.step > stop:
            console.warn(f"That is past step {stop:,}. For a shorter run, give another --workdir.")
        folder.write(recipe, earlier.config if earlier else config, dataset, layout.micro_batches)
    else:
        console.say(f"{'Resuming from' if tally.step else 'Starting at'} step {tally.step:,}")
        folder.write(recipe, config, dataset, layout.micro_batches)
        threads = 2 if config.memory_limit_gb else min(os.cpu_count() or 1, 16)
        feed = Feed(
            task.dataset, layout, config.seed, devices.mesh(), resident=resident, threads=threads
        )
        if config.memory_limit_gb:
            # A dispatch of no steps compiles, so that memory is free again before the first step.
            state, _ = learner.run_steps(
                state, task.orders._replace(steps=np.int32(0)), next(feed.blocks(0, range(1)))
            )
            memory.release()
        log = MetricsLog(folder.metrics, folder.curves, tally, layout, config.log_every_steps)
        with contextlib.closing(log):
            state = Loop(
                learner,
                feed,
                task.orders,
                log,
                lambda state: scorer.score(state, VALIDATION, TEST),
                scorer.save,
            ).run(state, stop)

    evaluation = scorer.score(state, TEST, VALIDATION)
    if evaluation:
        folder.write_evaluation(evaluation, int(state.step))
    return evaluation
