"""Fitting a step into `memory_limit_gb`, judged by what the compiler says each form needs."""

import bisect
import dataclasses
from collections.abc import Callable

import jax
import psutil

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.training import devices
from rootleaf.training.step import Learner

# On a CPU the limit is for the whole process, which also holds the compiler's leavings, the
# convolution library's scratch space, data in flight and a checkpoint being written.
_CPU_OVERHEAD_BYTES = 450_000_000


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


def fit_to_limit(
    learner: Learner,
    arguments: Callable[[Learner], tuple[object, ...]],
    has_batch_norm: bool,
    micro_batches: int | None,
    data_bytes: float,
) -> Learner:
    """Return the fastest form of `learner` that fits, with `micro_batches` if that is given.

    `arguments` gives the shapes that a form's `run_steps` takes.
    """
    limit = learner.config.memory_limit_gb
    other = data_bytes
    if devices.on_cpu():
        other += psutil.Process().memory_info().rss + _CPU_OVERHEAD_BYTES
    needs = {}

    def fits(form: tuple[int, bool]) -> bool:
        candidate = divided(learner, *form)
        stats = candidate.run_steps.lower(*arguments(candidate)).compile().memory_analysis()
        outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
        program = stats.argument_size_in_bytes + stats.temp_size_in_bytes + outputs
        needs[form] = (program * (devices.count() if devices.on_cpu() else 1) + other) / 1e9
        jax.clear_caches()
        return needs[form] <= limit

    forms = _forms(learner, has_batch_norm)
    if micro_batches:
        forms = [(micro_batches, False), (micro_batches, True)]
    first = bisect.bisect_left(forms, True, key=fits)
    if first == len(forms):
        raise UserError(
            f"memory_limit_gb is {limit:g}, but the smallest form of this run needs "
            f"{needs[forms[-1]]:.2f} GB. Raise the limit, or start a run with a lower image_size."
        )
    parts, remat = forms[first]
    console.say(
        f"Memory: about {needs[parts, remat]:.2f} of {limit:g} GB, with each batch in {parts} x "
        f"{learner.layout.batch_size // parts} images{', rematerialised' if remat else ''}"
    )
    return divided(learner, parts, remat)
