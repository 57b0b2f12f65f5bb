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
from rootleaf.inference.starting_point import resolve_start
from rootleaf.input_pipeline.dataset import load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named
from rootleaf.input_pipeline.sources import absolute_source, check_exists
from rootleaf.training import devices
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.fitting import fit
from rootleaf.training.run_folder import RunFolder


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"Out of memory: {str(error).partition(chr(10))[0]}\n"
            "Set --config.memory_limit_gb to what the device has. The batch size stays the same."
        ) from error


def _check_image_size(config: ConfigDict) -> None:
    smallest = nets.build(config.model, 2).backbone.smallest_image
    if config.image_size < smallest:
        raise UserError(
            f"image_size is {config.image_size}, but {config.model.name} needs {smallest} or more."
        )


def train(
    recipe: PathLike | ConfigDict,
    /,
    data: PathLike | None = None,
    workdir: PathLike | None = None,
    **overrides: Any,
) -> Evaluation | None:
    """Train `recipe` in `workdir`, or continue the run there, and return its score.

    `overrides` are config fields, such as `epochs=5` or `optimizer={"learning_rate": 0.01}`.
    """
    name, config = load_recipe(recipe, overrides)
    check_config(config)
    folder = RunFolder(workdir or Path("runs", name))
    earlier = folder.earlier_run()
    source = data or overrides.get("data") or (earlier.source if earlier else config.data)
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
    with folder.locked(), _explaining_memory():
        if not earlier and folder.earlier_run():
            folder.refuse(["another process began one just now"])
        dataset = load_dataset(config.data, config)
        if earlier:
            folder.check_data(earlier, dataset)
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
    folder = RunFolder(workdir)
    record, step = folder.read(), folder.checkpoints.latest_step()
    devices.cache_compilation()
    variables, saved = folder.checkpoints.restore_model(), folder.read_split()
    dataset = load_dataset(
        data or record.source, record.config, classes=record.classes, saved=saved
    )
    chosen = dataset.first_of(*([split_named(split)] if split else [TEST, VALIDATION]))
    if chosen is None:
        raise UserError(
            f"{dataset.source} has no {split or 'held-out'} split. "
            f"--split can be {' or '.join(dataset.splits)}."
        )

    if not data and dataset.fingerprint() != record.fingerprint:
        console.warn(f"{dataset.source} has changed since this run was trained.")
    trained_on = {sample.digest for sample in saved if sample.split == TRAIN}
    seen = sum(s.split == chosen and s.digest in trained_on for s in dataset.samples)
    if seen and chosen != TRAIN and dataset.fingerprint() != record.fingerprint:
        console.warn(f"The run was trained on {seen:,} of the images that are being scored.")

    with _explaining_memory():
        evaluation = Evaluator(record.network, batch_size)(variables, dataset, chosen)
    try:
        folder.write_evaluation(evaluation, step)
    except OSError as error:
        console.warn(f"Could not write eval.json in {folder.path}: {error.strerror}.")
    return evaluation
