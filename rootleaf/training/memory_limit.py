"""Fitting a step into `memory_limit_gb`, judged by what the compiler says each form needs."""

import bisect
import dataclasses
import functools
from collections.abc import Callable

import jax
import psutil

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.runtime import devices, hosts, memory
from rootleaf.training.step import Learner

# On a CPU the limit is for the whole process, which also holds the compiler's leavings, the
# convolution library's scratch space, data in flight and a checkpoint being written.
_CPU_OVERHEAD_BYTES = 550_000_000


def divided(learner: Learner, micro_batches: int, remat: bool = False) -> Learner:
    return dataclasses.replace(
        learner,
        network=learner.network.with_backbone(remat=remat),
        layout=dataclasses.replace(learner.layout, micro_batches=micro_batches),
    )


def _forms(learner: Learner, has_batch_norm: bool) -> list[tuple[int, bool]]:
    """Return (micro-batches, remat) from the most memory to the least.

    Splitting costs no arithmetic, so it comes first, unless it would change BatchNorm's result.
    """
    share = learner.layout.batch_size // learner.layout.devices
    splits = [n for n in range(1, share + 1) if share % n == 0]
    if not has_batch_norm:
        return [*((n, False) for n in splits), (share, True)]
    # One image would be normalised by its own statistics alone.
    usable = [n for n in splits if n == 1 or learner.layout.batch_size // n > 1]
    return [(1, False), *((n, True) for n in usable)]


def _process_bytes() -> int:
    jax.clear_caches()
    memory.release()
    return psutil.Process().memory_info().rss


def fit_to_limit(
    learner: Learner,
    arguments: Callable[[Learner], tuple[object, ...]],
    has_batch_norm: bool,
    earlier_parts: int | None,
    data_bytes: float,
) -> Learner:
    """Return the fastest form of `learner` that fits.

    `arguments` gives the shapes that a form's `run_steps` takes. `earlier_parts` is how the run
    has split its batches so far: that is kept if it fits, and with BatchNorm it must be.
    """
    limit = min(learner.config.memory_limit_gb, devices.memory_bytes() / 1e9)

    @functools.cache
    def needs_gb(form: tuple[int, bool]) -> float:
        candidate = divided(learner, *form)
        stats = candidate.run_steps.lower(*arguments(candidate)).compile().memory_analysis()
        outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
        total = stats.argument_size_in_bytes + stats.temp_size_in_bytes + outputs + data_bytes
        if devices.on_cpu():
            total = total * devices.count() + _process_bytes() + _CPU_OVERHEAD_BYTES
        return total / 1e9

    def first_fitting(forms: list[tuple[int, bool]]) -> tuple[int, bool] | None:
        index = bisect.bisect_left(forms, True, key=lambda form: needs_gb(form) <= limit)
        return forms[index] if index < len(forms) else None

    every = _forms(learner, has_batch_norm)
    forms = [form for form in every if form[0] == earlier_parts]
    chosen = first_fitting(forms)
    if not chosen and not (forms and has_batch_norm):
        forms = every
        chosen = first_fitting(forms)
    if not chosen:
        raise UserError(
            f"The memory limit is {limit:g} GB, but the smallest form of this run needs "
            f"{needs_gb(forms[-1]):.2f}. Raise the limit, or start a run with a lower image_size."
        )
    parts, remat = hosts.largest(*chosen)  # the form that fits on every host
    console.say(
        f"Memory: about {needs_gb(chosen):.2f} of {limit:g} GB, with each batch in {parts} x "
        f"{learner.layout.batch_size // parts} images{', rematerialised' if remat else ''}"
    )
    return divided(learner, parts, bool(remat))
