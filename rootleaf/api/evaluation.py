"""Scoring a run folder."""

import functools
from collections.abc import Callable

from rootleaf import console
from rootleaf.api import outcomes
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.input_pipeline.dataset import Dataset, Scoring, load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named
from rootleaf.methods.hierarchy.scoring import score_hierarchy
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices
from rootleaf.training.evaluation import Evaluation, Evaluator


def evaluate(
    workdir: PathLike,
    data: PathLike | None = None,
    split: str | None = None,
    batch_size: int | None = None,
    memory_limit_gb: float | None = None,
) -> Evaluation:
    """Score a run's last checkpoint on `split`: by default the test split, or else validation."""
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size is {batch_size}, but must be 1 or more.")
    folder = RunFolder(workdir)
    record, step = folder.read(), folder.checkpoints.latest_step()
    devices.cache_compilation()
    score: Callable[[Dataset, str], Evaluation]
    if record.config.hierarchy.kind == "leaves":
        score = functools.partial(
            score_hierarchy, RootAndLeaves(folder, record, memory_limit_gb, batch_size)
        )
    else:
        score = functools.partial(
            Evaluator(record.network, batch_size), folder.checkpoints.restore_model()
        )
    wanted = [split_named(split)] if split else [TEST, VALIDATION]
    saved = folder.read_split()
    scoring = Scoring(record.classes, record.taxonomy, saved, wanted)
    dataset = load_dataset(data or record.source, record.config, scoring)
    chosen = dataset.first_of(*wanted)
    if chosen is None:
        raise UserError(
            f"{dataset.source} has no {split or 'held-out'} split. "
            f"--split can be {' or '.join(dataset.splits)}."
        )

    then, now = (
        sorted((s.digest, s.label) for s in samples if s.split == chosen)
        for samples in (saved, dataset.samples)
    )
    if then != now and not data:
        console.warn(f"The {chosen} split of {dataset.source} has changed since training.")
    if then != now and chosen != TRAIN:
        outcomes.warn_if_trained_on(folder, dataset, chosen)

    with outcomes.explaining_faults(
        folder, "Give a small --batch_size, such as 4. The score is the same."
    ):
        evaluation = score(dataset, chosen)
    try:
        folder.write_evaluation(evaluation, step)
    except OSError as error:
        console.warn(f"Could not write eval.json in {folder.path}: {error.strerror}.")
    else:
        del score  # and so its weights
        if record.config.report:
            outcomes.report(folder, dataset, evaluation, memory_limit_gb)
    return evaluation
