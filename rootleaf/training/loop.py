"""The training loop."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence

import numpy as np

from rootleaf import console
from rootleaf.errors import Interrupted, UserError
from rootleaf.input_pipeline.batching import Batch
from rootleaf.runtime import devices, hosts, memory
from rootleaf.runtime.signals import deferred_signals
from rootleaf.training.experiment import Experiment
from rootleaf.training.run import Run


def train(experiments: Sequence[Experiment]) -> list[Run]:
    """Take each experiment from its last checkpoint to its stop.

    Several must differ only in their seed. They then take their steps together, in one program.
    """
    all_runs = [Run(experiment) for experiment in experiments]
    runs = [run for run in all_runs if not run.finished]
    if not runs:
        return all_runs

    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.started())
        first, config = runs[0], runs[0].experiment.config
        if any(run.learner.layout != first.learner.layout for run in runs):
            raise UserError("These runs were saved with other micro-batches. Drop --together.")
        signals = stack.enter_context(deferred_signals())
        keep_memory = devices.on_cpu() and not config.memory_limit_gb
        check_heap = stack.enter_context(memory.keeping_freed(keep_memory))
        advance = stack.enter_context(
            console.progress("Training", first.experiment.stop, "steps", done=first.step)
        )
        for run in runs:
            run.evaluate_if_due(signals)  # a signal may have put off the last epoch's score

        saved_at = time.monotonic()
        for blocks, stops in _dispatches(runs):
            steps_before = first.step

            results = first.learner.train_steps(
                [run.state for run in runs],
                [
                    (run.experiment.hyperparameters, stop)
                    for run, stop in zip(runs, stops, strict=True)
                ],
                blocks,
            )
            for run, stop, (state, metrics) in zip(runs, stops, results, strict=True):
                run.record(state, metrics, stop)
                run.evaluate_if_due(signals)

            check_heap()
            advance(first.step - steps_before, first.status)
            overdue = time.monotonic() - saved_at >= config.checkpoint_every_seconds
            overdue, caught = hosts.max_over_hosts(overdue, signals.caught)
            if caught:
                break
            if overdue:
                for run in runs:
                    run.save()
                saved_at = time.monotonic()

        for run in runs:
            run.save()
        (caught,) = hosts.max_over_hosts(signals.caught)
        if caught:
            raise Interrupted(first.step, caught)
    return all_runs


def _dispatches(runs: Sequence[Run]) -> Iterator[tuple[list[Batch], list[np.int32]]]:
    """Yield each run's next block of batches, and the step at which it is to stop.

    A run that has ended repeats another's block with a stop of 0, so nothing is compiled again.
    """
    for work in itertools.zip_longest(*(run.blocks() for run in runs)):
        any_block = next(own[0] for own in work if own)
        yield (
            [own[0] if own else any_block for own in work],
            [own[1] if own else np.int32(0) for own in work],
        )
