"""Scoring a run folder."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rootleaf import console
from rootleaf.api import outcomes
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.input_pipeline.dataset import Dataset, Scoring, load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named
from rootleaf.input_pipeline.saved_split import Placed
from rootleaf.input_pipeline.sources.choice import Source
from rootleaf.methods.hierarchy.scoring import score_hierarchy
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices
from rootleaf.settings.fields import READING_FIELDS, check_reading_fields, flatten
from rootleaf.settings.loading import with_overrides
from rootleaf.training.evaluation import Evaluation, Evaluator


def _images_in(samples: Sequence[Placed], split: str) -> list[tuple[str, str]]:
    return sorted((sample.digest, sample.label) for sample in samples if sample.split == split)


def evaluate(
    workdir: PathLike,
    data: Source | None = None,
    split: str | None = None,
    batch_size: int | None = None,
    memory_limit_gb: float | None = None,
    **reading: Any,
) -> Evaluation:
    """Score a run's last checkpoint on `split`: by default the test split, or else validation.

    `reading` are config fields that say how `data` is read, such as `label_pattern`.
    """
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size is {batch_size}, but must be 1 or more.")
    if split and not split_named(split):
        raise UserError(f"The split is {split!r}, but must be train, validation or test.")
    folder = RunFolder(workdir)
    record, steps = folder.read(), folder.steps()
    check_reading_fields(reading)
    # Fields that are given are for this data, so the run's own must not get in their way.
    cleared = {name: "" for name in READING_FIELDS if name != "levels" and reading}
    config = with_overrides(record.config, cleared | flatten(reading))
    devices.cache_compilation()
    score: Callable[[Dataset, str], Evaluation]
    if config.hierarchy.kind == "leaves":
        score = functools.partial(
            score_hierarchy, RootAndLeaves(folder, record, memory_limit_gb, batch_size)
        )
    else:
        score = functools.partial(
            Evaluator(record.network, batch_size), folder.checkpoints.restore_model(steps["step"])
        )
    wanted = [split_named(split)] if split else [TEST, VALIDATION]
    saved = folder.read_split()
    scoring = Scoring(record.classes, record.taxonomy, saved, wanted, inherits_fields=not reading)
    dataset = load_dataset(record.source if data is None else data, config, scoring)
    chosen = dataset.first_of(*wanted)
    if chosen is None:
        raise UserError(
            f"{dataset.source} has no {split or 'held-out'} split. "
            f"--split can be {' or '.join(dataset.splits)}."
        )

    is_unchanged = _images_in(saved, chosen) == _images_in(dataset.samples, chosen)
    if not is_unchanged and data is None:
        console.warn(f"The {chosen} split of {dataset.source} has changed since training.")
    left_out = dataset.left_out(chosen)
    if data is None:  # the run's other splits were never meant to be in it
        left_out = {why: n for why, n in left_out.items() if not why.startswith("in the run's")}
    if left_out:
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in left_out.items())
        console.say(f"Left out of this score: {reasons}.")
    if chosen != TRAIN:
        outcomes.warn_if_trained_on(
            record.parent_run() if is_unchanged else folder, dataset, chosen
        )

    remedy = "Give a small --batch_size, such as 4. The score is the same."
    with outcomes.explaining_faults(folder, remedy):
        evaluation = outcomes.with_leaks(score(dataset, chosen), dataset, saved)
    del score  # and so its weights
    own_split = TEST if any(sample.split == TEST for sample in saved) else VALIDATION
    is_own = is_unchanged and chosen == own_split
    try:
        folder.write_evaluation(evaluation.as_dict(), steps, is_own=is_own)
    except OSError as error:
        console.warn(f"Could not write eval.json in {folder.path}: {error.strerror}.")
        return evaluation
    if is_own and config.report:
        outcomes.report(folder, dataset, evaluation, memory_limit_gb)
    return evaluation
