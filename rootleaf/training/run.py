"""One experiment in progress: its state, its log, its scores and its checkpoints."""

import collections
import contextlib
import copy
import dataclasses
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.batching import Batch, Feed
from rootleaf.input_pipeline.listing import TEST, VALIDATION
from rootleaf.nets.classifier import without_heads
from rootleaf.runs.metrics_log import LOWER_RATE, MetricsLog, Progress
from rootleaf.runs.trees import from_saved, to_saved
from rootleaf.runtime import devices, hosts, memory
from rootleaf.runtime.signals import Abandoned, Signals
from rootleaf.training.evaluation import Evaluation
from rootleaf.training.experiment import Experiment, WarmStart, overlaid
from rootleaf.training.memory_limit import learner_that_fits
from rootleaf.training.step import Metrics, TrainState
from rootleaf.training.trained import TrainedModel

_DISPATCH_SECONDS = 1.0  # long enough to hide a dispatch, short enough to answer Ctrl-C


def _is_resident(experiment: Experiment) -> bool:
    """Whether the training images stay on the devices, rather than being streamed."""
    config = experiment.config
    if hosts.count() > 1:
        return False
    if config.residence != "auto":
        return config.residence == "device"
    limit = (config.memory_limit_gb or math.inf) * 1e9
    return experiment.data_bytes <= min(devices.resident_bytes(), limit / 20)


class Run:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.learner = experiment, experiment.learner
        folder, warm_start = experiment.folder, experiment.warm_start
        folder.checkpoints.set_aside_damaged()
        self.progress = Progress(**hosts.from_leader(folder.read_progress))
        began_from = self.progress.early_start
        if warm_start and began_from and began_from != warm_start().steps:
            console.say(f"{folder.path} began from weights that have trained on, so starts again.")
            folder.checkpoints.clear()
            self.progress = Progress()
        self.step = self._saved_step = self.progress.step  # the log may be a dispatch behind this
        last_logged = hosts.from_leader(lambda: [p["step"] for p in folder.read_metrics()[-1:]])
        unscored = self._score_is_due() and last_logged != [self.step]
        self.finished = self.step >= experiment.stop and not unscored

        self._latest: TrainedModel | None = None
        self._best: TrainedModel | None = None
        self._is_loaded = False
        self._unread: collections.deque[tuple[range, Metrics]] = collections.deque()
        self._dispatch_steps = 1

    def as_warm_start(self) -> WarmStart:
        """Return the trained backbone, for a later network to begin from."""
        checkpoints, early_start = self.experiment.folder.checkpoints, self.progress.early_start
        return WarmStart(
            lambda: without_heads(checkpoints.restore_model()),
            f"{early_start} {self.step}",
            bool(early_start) or self.step < self.experiment.total_steps,
        )

    def _load(self) -> None:
        """Restore the state from the last checkpoint, or make the first."""
        experiment, progress = self.experiment, self.progress
        resident_bytes = experiment.data_bytes if _is_resident(experiment) else 0
        micro_batches = progress.micro_batches if progress.step else None
        self.learner = learner_that_fits(experiment, micro_batches, resident_bytes)
        progress.micro_batches = self.learner.layout.micro_batches
        progress.total_steps, progress.fingerprint = experiment.total_steps, experiment.fingerprint
        if progress.step:
            saved = hosts.from_leader(lambda: experiment.folder.checkpoints.restore("training"))
            state = from_saved(self.learner.state_shapes, saved)
            if progress.best:
                self._best = TrainedModel(experiment, self.learner, saved["best"])
        else:
            variables = experiment.initial_variables(experiment)
            if experiment.warm_start:
                start = experiment.warm_start()
                variables = overlaid(variables, start.variables())
                progress.early_start = start.steps if start.unfinished else ""
            state = jax.jit(self.learner.create_state)(variables)
        self.state = devices.replicate(state, self.learner.layout.devices)
        self._is_loaded = True

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        experiment, config = self.experiment, self.experiment.config
        self._load()
        console.say(f"{'Resuming from' if self.step else 'Starting at'} step {self.step:,}")
        self._feed = Feed(
            experiment.dataset,
            self.learner.layout,
            experiment.seed,
            resident=_is_resident(experiment),
            threads=2 if config.memory_limit_gb else min(os.cpu_count() or 1, 16),
        )
        if config.memory_limit_gb:
            # A dispatch of no steps compiles, so that memory is free again before the first step.
            block, _ = next(self._feed.blocks(0, 1))
            settings = experiment.hyperparameters, np.int32(0)
            ((self.state, _),) = self.learner.train_steps([self.state], [settings], [block])
            memory.release()
        self._log = MetricsLog(
            experiment.folder.metrics,
            experiment.folder.curves,
            self.progress,
            batch_size=self.learner.layout.batch_size,
            steps_per_epoch=experiment.steps_per_epoch,
            every_steps=config.log_every_steps,
        )
        self._read_at = time.perf_counter()
        with contextlib.closing(self._log):
            yield

    def blocks(self) -> Iterator[tuple[Batch, np.int32]]:
        """Yield a block of batches for each dispatch, with the step at which it is to stop."""
        for block, end in self._feed.blocks(self.step, self.experiment.stop):
            while self.step < end:
                stop = end
                if not self.learner.runs_whole_blocks:
                    stop = min(end, self.step + hosts.max_over_hosts(self._dispatch_steps)[0])
                yield block, np.int32(stop)

    def record(self, state: TrainState, metrics: Metrics, stop: np.int32) -> None:
        """Take the result of a dispatch that trained up to `stop`."""
        self.state, self._latest = state, None
        if stop > self.step:
            self._unread.append((range(self.step, stop), metrics))
            self.step = int(stop)
        # One dispatch stays queued, so that the device is never idle. The first is read at once,
        # so that compilation does not blur the times of those that follow.
        self._read_metrics(leave=1 if self._log.last else 0)

    def _read_metrics(self, leave: int = 0) -> None:
        block_steps = self.learner.layout.block_steps
        while len(self._unread) > leave:
            steps, metrics = self._unread.popleft()
            sums, values = jax.tree.map(np.ndarray.tolist, jax.device_get(metrics))
            now = time.perf_counter()
            seconds, self._read_at = (now - self._read_at) / len(steps), now
            for step in steps:
                place = step % self.experiment.steps_per_epoch % block_steps
                self._log.add_step(
                    {name: column[place] for name, column in sums.items()},
                    {name: column[place] for name, column in values.items()},
                    seconds,
                )
            wanted = math.ceil(_DISPATCH_SECONDS / seconds)
            self._dispatch_steps = min(wanted, 4 * self._dispatch_steps, block_steps)

    @property
    def status(self) -> str:
        point = self._log.last
        loss = f", loss {point['loss']:.3f}" if "loss" in point else ""
        return f"{point['images_per_second']:,.0f} images/s{loss}" if point else ""

    def latest_model(self) -> TrainedModel:
        if self._latest is None:
            self._latest = TrainedModel.from_state(self.experiment, self.learner, self.state)
        return self._latest

    def kept_model(self) -> TrainedModel:
        """Return the last model, or with `keep="best"` the best so far on validation data."""
        if not self._is_loaded:  # it was finished already, so has not been started
            self._load()
        return self._best or self.latest_model()

    def _score_is_due(self) -> bool:
        ends_epoch = self.step % self.experiment.steps_per_epoch == 0
        return ends_epoch and self.progress.last_point < self.step

    def _keep_if_best(self, score: Evaluation) -> None:
        best = self.progress.best
        if not best or (score.top1, -score.loss) > (best["top1"], -best["loss"]):
            epoch = self.step // self.experiment.steps_per_epoch
            self.progress.best = {"epoch": epoch, "top1": score.top1, "loss": score.loss}
            self._best = self.latest_model().on_host()

    def evaluate_if_due(self, signals: Signals) -> None:
        """Score and log an epoch that has ended. A signal puts that off until the run resumes."""
        if not self._score_is_due():
            return
        self._read_metrics()
        keeps_best = self.experiment.config.keep == "best"
        try:
            # Hosts score together, so none may leave; and the best must be known before a save.
            if hosts.count() > 1 or keeps_best:
                score = self.latest_model().score(VALIDATION, TEST)
            else:
                score = signals.unless_caught(lambda: self.latest_model().score(VALIDATION, TEST))
        except Abandoned:
            return
        if keeps_best and score and score.split == VALIDATION:
            self._keep_if_best(score)
        console.say(_epoch_line(self._log.write_point(score.for_log() if score else {}), score))

    def save(self) -> None:
        experiment = self.experiment
        if self.step == self._saved_step:
            return
        self._read_metrics()
        progress = copy.deepcopy(self.progress)
        ends_within_epoch = self.step == experiment.stop and self.step % experiment.steps_per_epoch
        if ends_within_epoch and progress.last_point < self.step:
            # The saved progress predates this line, so a resumed run takes it out of the log.
            self._log.write_point()
        self._log.sync()
        training: dict[str, Any] = to_saved(self.state)
        if not all(np.isfinite(value).all() for value in jax.tree.leaves(training)):
            raise UserError(
                f"The weights are not finite at step {self.step:,}, so they were not saved. "
                + LOWER_RATE
            )
        if self._best:
            training["best"] = to_saved(self._best.variables)
        model = to_saved(experiment.to_model(self.kept_model().variables))
        if hosts.is_leader():
            experiment.folder.checkpoints.save(
                self.step, model, training, dataclasses.asdict(progress)
            )
        self._saved_step = self.step


def _epoch_line(point: dict[str, float], score: Evaluation | None) -> str:
    means = []
    for name, value in sorted(point.items(), reverse=True):
        if name.startswith("train_"):
            title = name.removeprefix("train_").replace("_", " ")
            means.append(f"{title} {value:.2%}" if title == "accuracy" else f"{title} {value:.4f}")
    line = f"Epoch {point['epoch']:.0f}: {', '.join(means)}"
    if score:
        line += f"; {score.split} loss {score.loss:.4f}, top-1 {score.top1:.2%}"
    return line
