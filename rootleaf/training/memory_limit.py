"""Fitting a step into `memory_limit_gb`, judged by what the compiler says each plan needs."""

import bisect
import dataclasses
import functools
import math
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.batching import Batch
from rootleaf.runtime import devices, hosts, memory
from rootleaf.training.experiment import Experiment
from rootleaf.training.step import Learner, SupervisedLearner

# On a CPU the limit is for the whole process, which also holds what the compiler keeps, oneDNN's
# scratch space, data in flight and a checkpoint being written.
_CPU_OVERHEAD_BYTES = 550_000_000

# A hierarchy's leaves have one learner, and are planned and compiled once.
_chosen: weakref.WeakKeyDictionary[Learner, dict[int | None, Learner]] = weakref.WeakKeyDictionary()


class Plan(NamedTuple):
    micro_batches: int
    remat: bool = False


def with_plan(plan: Plan, learner: SupervisedLearner) -> SupervisedLearner:
    return dataclasses.replace(
        learner,
        network=learner.network.with_backbone(remat=plan.remat),
        layout=dataclasses.replace(learner.layout, micro_batches=plan.micro_batches),
        eval_batch_size=learner.layout.batch_size // plan.micro_batches,
    )


def plans(learner: SupervisedLearner) -> list[Plan]:
    """Return them from the most memory to the least.

    Splitting costs no arithmetic, so it comes first, unless it would change BatchNorm's result.
    """
    batch_size = learner.layout.batch_size
    share = batch_size // learner.layout.devices
    splits = [n for n in range(1, share + 1) if share % n == 0]
    if not learner.normalises_batches:
        return [*map(Plan, splits), Plan(share, remat=True)]
    # One image would be normalised by its own statistics alone.
    return [Plan(1), *(Plan(n, remat=True) for n in splits if n == 1 or batch_size // n > 1)]


def argument_shapes(experiment: Experiment, learner: Learner) -> tuple[list[Any], ...]:
    """Return what `learner.train_steps` takes, without making a state or reading a block."""
    example = experiment.dataset.read(np.zeros(1, int))
    slots = learner.layout.indices(np.zeros(1, np.int8), 0)[devices.own()].shape
    block = Batch(
        jax.ShapeDtypeStruct((*slots, example.size), example.dtype),
        jax.ShapeDtypeStruct(slots, np.int32),
    )
    return [learner.state_shapes], [(experiment.hyperparameters, np.int32(0))], [block]


def _needs_gb(experiment: Experiment, learner: Learner, data_bytes: int) -> float:
    try:
        program = learner.train_steps.lower(*argument_shapes(experiment, learner)).compile()
    except jax.errors.JaxRuntimeError as error:
        if devices.is_out_of_memory(error):  # a TPU's compiler refuses what does not fit
            return math.inf
        raise
    stats = program.memory_analysis()
    outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
    total = stats.argument_size_in_bytes + stats.temp_size_in_bytes + outputs + data_bytes
    if devices.on_cpu():
        del program
        jax.clear_caches()
        memory.release()
        total = total * devices.count() + memory.process_bytes() + _CPU_OVERHEAD_BYTES
    return total / 1e9


def _fastest_plan(
    experiment: Experiment,
    learner: SupervisedLearner,
    saved_micro_batches: int | None,
    data_bytes: int,
) -> Plan:
    """The run's earlier split of its batches is kept if it fits, and with BatchNorm it must be."""
    limit = min(experiment.config.memory_limit_gb, devices.memory_bytes() / 1e9)

    @functools.cache
    def needs_gb(plan: Plan) -> float:
        return _needs_gb(experiment, with_plan(plan, learner), data_bytes)

    def first_fitting(options: list[Plan]) -> Plan | None:
        index = bisect.bisect_left(options, True, key=lambda plan: needs_gb(plan) <= limit)
        return options[index] if index < len(options) else None

    options = [plan for plan in plans(learner) if plan.micro_batches == saved_micro_batches]
    chosen = first_fitting(options)
    if not chosen and not (options and learner.normalises_batches):
        options = plans(learner)
        chosen = first_fitting(options)
    if not chosen:
        least = needs_gb(options[-1])
        amount = f"{least:.2f}" if math.isfinite(least) else "more than the device has"
        raise UserError(
            f"The memory limit is {limit:g} GB, but the smallest form of this run needs {amount}. "
            "Raise the limit, or start a run with a lower image_size."
        )
    micro_batches, remat = hosts.max_over_hosts(*chosen)  # the plan that fits on every host
    console.say(
        f"Memory: about {needs_gb(chosen):.2f} of {limit:g} GB, with each batch in "
        f"{micro_batches} x {learner.layout.batch_size // micro_batches} images"
        f"{', rematerialised' if remat else ''}"
    )
    return Plan(micro_batches, bool(remat))


def learner_that_fits(
    experiment: Experiment, saved_micro_batches: int | None, data_bytes: int
) -> Learner:
    """`saved_micro_batches` is a checkpoint's, if there is one. `data_bytes` are on each device."""
    learner, limit = experiment.learner, experiment.config.memory_limit_gb
    if not isinstance(learner, SupervisedLearner):
        return learner
    # Micro-batches are BatchNorm's batches, so with it they are part of the run.
    fixed_micro_batches = (
        saved_micro_batches if saved_micro_batches and learner.normalises_batches else 1
    )
    if not limit and fixed_micro_batches == 1:
        return learner
    batch_size = learner.layout.batch_size
    if batch_size // fixed_micro_batches % devices.total():
        raise UserError(
            f"This run normalises {batch_size // fixed_micro_batches} images at a time, "
            f"which the {devices.total()} devices do not divide. Continue it on fewer."
        )
    known = _chosen.setdefault(learner, {})
    if saved_micro_batches not in known:
        plan = Plan(fixed_micro_batches)
        if limit:
            plan = _fastest_plan(experiment, learner, saved_micro_batches, data_bytes)
        if learner.normalises_batches and plan.micro_batches > 1:
            console.warn(
                f"BatchNorm sees {batch_size // plan.micro_batches} images at a time, "
                f"not {batch_size}, so the updates differ from those of an unsplit run."
            )
        known[saved_micro_batches] = with_plan(plan, learner)
    return known[saved_micro_batches]
