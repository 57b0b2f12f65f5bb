"""Training and evaluation, from a recipe or a run folder to a result."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rootleaf import console, nets
from rootleaf.configs._checks import check_config
from rootleaf.configs._loading import load_recipe
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.inference.starting_point import parent_run, resolve_start
from rootleaf.input_pipeline.dataset import Dataset, Scoring, load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named
from rootleaf.input_pipeline.sources import absolute_source, check_exists
from rootleaf.training import devices
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.fitting import fit
from rootleaf.training.run_folder import RunFolder


@contextlib.contextmanager
def _explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"Out of memory: {cause}\n{remedy}") from error


def _check_image_size(config: ConfigDict) -> None:
    smallest = nets.build(config.model, 2).backbone.smallest_image
    if config.image_size < smallest:
        raise UserError(
            f"image_size is {config.image_size}, but {config.model.name} needs {smallest} or more."
        )


def _warn_if_trained_on(run: RunFolder, dataset: Dataset, *splits: str) -> None:
    trained_on = {sample.digest for sample in run.read_split() if sample.split == TRAIN}
    if seen := sum(s.split in splits and s.digest in trained_on for s in dataset.samples):
        console.warn(f"{run.path} was trained on {seen:,} of the images that are being scored.")


def train(
    recipe: PathLike | ConfigDict,
    data: PathLike | None = None,
    workdir: PathLike | None = None,
    **overrides: Any,
) -> Evaluation | None:
    """Train `recipe` in `workdir`, or continue the run there, and return its score.

    `overrides` are config fields, such as `epochs=5` or `optimizer={"learning_rate": 0.01}`.
    """
    name, config = load_recipe(recipe, overrides)
    return train_config(name, config, data, workdir)


def train_config(
    name: str, config: ConfigDict, data: PathLike | None, workdir: PathLike | None
) -> Evaluation | None:
    check_config(config)
    folder = RunFolder(workdir or Path("runs", name))
    earlier = folder.earlier_run()
    source = data or config.data or (earlier.source if earlier else "")
    if not source:
        raise UserError(f"The recipe {name} needs --data. {config.data_hint}".strip())
    config.data = absolute_source(source)
    check_exists(config.data)
    devices.cache_compilation()
    devices.check_batch_size(config.batch_size)

    backbone = resolve_start(config, folder, earlier)
    _check_image_size(config)
    if earlier:
        folder.check_config(earlier, config)
    devices.announce(config.precision)
    remedy = (
        "Set --config.memory_limit_gb to the memory that is free. "
        "It finds a split of the batch that fits, and keeps batch_size."
    )
    with folder.locked(), _explaining_memory(remedy):
        if not earlier and folder.earlier_run():
            folder.refuse(["another process began one just now"])
        dataset = load_dataset(config.data, config)
        if earlier:
            folder.check_data(earlier, dataset)
        elif parent := parent_run(config):
            _warn_if_trained_on(parent, dataset, VALIDATION, TEST)
        evaluation = fit(name, config, dataset, folder, earlier, backbone)
    console.say(f"Run folder: {folder.path}")
    return evaluation


def evaluate(
    workdir: PathLike,
    data: PathLike | None = None,
    split: str | None = None,
    batch_size: int | None = None,
) -> Evaluation:
    """Score a run's last checkpoint on `split`: by default the test split, or else validation."""
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size is {batch_size}, but must be 1 or more.")
    folder = RunFolder(workdir)
    record, step = folder.read(), folder.checkpoints.latest_step()
    devices.cache_compilation()
    variables = folder.checkpoints.restore_model()
    wanted = [split_named(split)] if split else [TEST, VALIDATION]
    saved = folder.read_split()
    dataset = load_dataset(
        data or record.source, record.config, scoring=Scoring(record.classes, saved, wanted)
    )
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
        _warn_if_trained_on(folder, dataset, chosen)

    with _explaining_memory("Give a small --batch_size, such as 4. The score is the same."):
        evaluation = Evaluator(record.network, batch_size)(variables, dataset, chosen)
    try:
        folder.write_evaluation(evaluation, step)
    except OSError as error:
        console.warn(f"Could not write eval.json in {folder.path}: {error.strerror}.")
    return evaluation
