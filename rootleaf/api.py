"""Training and evaluation, from a recipe or a run folder to a result."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.configs._checks import check_config
from rootleaf.configs._loading import load_recipe
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike
from rootleaf.hierarchy.joint import RootAndLeaves
from rootleaf.hierarchy.scoring import score_hierarchy
from rootleaf.hierarchy.training import HierarchyTraining, Part, parse_part
from rootleaf.inference.starting_point import parent_run, resolve_start
from rootleaf.input_pipeline.dataset import Dataset, Scoring, load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, split_named
from rootleaf.input_pipeline.sources import absolute_source, check_exists
from rootleaf.nets.classifier import Variables
from rootleaf.pretrain.stack import Pretraining
from rootleaf.pretrain.targets import targets_of
from rootleaf.training import devices
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.fitting import Fitting
from rootleaf.training.model_folder import ModelFolder
from rootleaf.training.networks import check_networks, main_network, parameter_count
from rootleaf.training.run_folder import Record, RunFolder
from rootleaf.training.task import Task


@contextlib.contextmanager
def _explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"Out of memory: {cause}\n{remedy}") from error


def _warn_if_trained_on(run: RunFolder, dataset: Dataset, *splits: str) -> None:
    trained_on = {sample.digest for sample in run.read_split() if sample.split == TRAIN}
    if seen := sum(s.split in splits and s.digest in trained_on for s in dataset.samples):
        console.warn(f"{run.path} was trained on {seen:,} of the images that are being scored.")


def _report(
    folder: RunFolder, dataset: Dataset, evaluation: Evaluation | None, limit_gb: float | None
) -> None:
    from rootleaf.reports.run_report import write_report  # Matplotlib is slow to import

    try:
        write_report(folder, dataset, evaluation, limit_gb)
    except (OSError, UserError) as error:  # the run and its score are safe, and matter more
        console.warn(f"Could not write {folder.report}: {error}")


def _announce(config: ConfigDict, dataset: Dataset) -> None:
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.splits.items())
    groups = f" in {len(dataset.taxonomy.groups):,} groups" if dataset.taxonomy else ""
    console.say(f"Data: {dataset.source}, {len(dataset.classes):,} classes{groups}; {counts}")
    if len(dataset.splits) == 1:
        console.warn("No image is held out, so there will be no score.")
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    start = f", from {config.weights}" if config.weights else ""
    start += ", training only the head" if config.freeze == "true" else ""
    console.say(
        f"Network: {config.model.name}, {parameter_count(network, config.image_size):,} "
        f"parameters, {config.image_size} px{start}"
    )


def _train_one_network(
    name: str, config: ConfigDict, dataset: Dataset, folder: RunFolder, backbone: Variables | None
) -> Evaluation | None:
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    task = Task(config, network, dataset, backbone)
    start = None
    if targets_of(config, None).root:
        start = Pretraining(config, network, dataset, task.scaling, folder.pretraining / "root")
    earlier = folder.earlier_run()
    trained_further = earlier and (folder.checkpoints.latest_step() or 0) > task.stop
    folder.write(name, earlier.config if earlier and trained_further else config, dataset)
    fitting = Fitting(task, folder, start)
    if fitting.finished:
        console.say(
            f"The run is already at step {fitting.tally.step:,}; there is nothing to train."
        )
    if trained_further:
        console.warn(f"That is past step {task.stop:,}. For a shorter run, give another --workdir.")
    fitting.run()
    return fitting.final_score()


def _train_hierarchy(
    name: str,
    config: ConfigDict,
    dataset: Dataset,
    folder: RunFolder,
    backbone: Variables | None,
    part: Part | None,
) -> Evaluation | None:
    training = HierarchyTraining(config, dataset, folder, backbone, part)
    with (
        ModelFolder(folder.path / ".parts").locked(wait=True) if part else contextlib.nullcontext()
    ):
        if part and (other := folder.earlier_run()):  # it may have begun since we looked
            folder.check_config(other, config)
            folder.check_data(other, dataset)
        folder.write(name, config, dataset)
        if part:
            folder.leaves.mkdir(exist_ok=True)  # from now on, the record binds the other parts
    if unfinished := training.run():
        console.say(f"This part is done. Other parts have still to train {some(unfinished)}.")
        return None
    split = dataset.first_of(TEST, VALIDATION)
    if split is None:
        return None
    hierarchy = RootAndLeaves(folder, folder.read(), config.memory_limit_gb)
    return score_hierarchy(hierarchy, dataset, split)


def train(
    recipe: PathLike | ConfigDict,
    data: PathLike | None = None,
    workdir: PathLike | None = None,
    part: str | None = None,
    **overrides: Any,
) -> Evaluation | None:
    """Train `recipe` in `workdir`, or continue the run there, and return its score.

    `overrides` are config fields, such as `epochs=5` or `optimizer={"learning_rate": 0.01}`.
    `part`, such as "2/8", trains that share of a hierarchy's networks.
    """
    name, config = load_recipe(recipe, overrides)
    return train_config(name, config, data, workdir, part)


def _settle_sources(
    name: str, config: ConfigDict, data: PathLike | None, earlier: Record | None
) -> None:
    """Make the paths absolute. A continued run remembers those that are not given."""
    source = data or config.data or (earlier.source if earlier else "")
    if not source:
        raise UserError(f"The recipe {name} needs --data. {config.data_hint}".strip())
    config.data = absolute_source(source)
    check_exists(config.data)
    if earlier:
        config.levels = config.levels or (None if config.groups else earlier.config.levels)
        config.groups = config.groups or earlier.config.groups
        config.pretrain.data = config.pretrain.data or earlier.config.pretrain.data
    config.groups = config.groups and absolute_source(config.groups)
    config.pretrain.data = config.pretrain.data and absolute_source(config.pretrain.data)


def train_config(
    name: str,
    config: ConfigDict,
    data: PathLike | None,
    workdir: PathLike | None,
    part: str | None = None,
) -> Evaluation | None:
    check_config(config)
    share = parse_part(part, config) if part else None
    folder = RunFolder(workdir or Path("runs", name))
    earlier = folder.earlier_run()
    _settle_sources(name, config, data, earlier)
    devices.cache_compilation()
    devices.check_batch_size(config.batch_size)

    backbone = resolve_start(config, folder, earlier)
    check_networks(config)
    if earlier:
        folder.check_config(earlier, config)
    devices.announce(config.precision)
    remedy = (
        "Set --config.memory_limit_gb to the memory that is free. "
        "It finds a split of the batch that fits, and keeps batch_size."
    )
    with contextlib.nullcontext() if share else folder.locked(), _explaining_memory(remedy):
        if not earlier and not share and folder.earlier_run():
            folder.refuse(["another process began one just now"])
        dataset = load_dataset(config.data, config)
        if earlier:
            folder.check_data(earlier, dataset)
        elif parent := parent_run(config):
            _warn_if_trained_on(parent, dataset, VALIDATION, TEST)
        _announce(config, dataset)
        if config.hierarchy.kind == "leaves":
            evaluation = _train_hierarchy(name, config, dataset, folder, backbone, share)
        else:
            evaluation = _train_one_network(name, config, dataset, folder, backbone)
        if evaluation:
            folder.write_evaluation(evaluation, folder.checkpoints.latest_step())
        if config.report and (evaluation or not share):
            _report(folder, dataset, evaluation, config.memory_limit_gb)
    console.say(f"Run folder: {folder.path}")
    return evaluation


def train_seeds(
    name: str,
    config: ConfigDict,
    data: PathLike | None,
    workdir: PathLike | None,
    part: str | None,
    seeds: Sequence[int],
) -> list[Path]:
    """Train a run for each seed, and return their folders."""
    parent = RunFolder(workdir or Path("runs", name))
    if parent.earlier_run():
        parent.refuse(["it has one seed, and --seeds needs a folder for several"])
    folders = [parent.path / f"seed-{seed}" for seed in seeds]
    for seed, folder in zip(seeds, folders, strict=True):
        console.say(f"Seed {seed}")
        own = copy.deepcopy(config)
        own.seed = seed
        train_config(name, own, data, folder, part)
    return folders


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
        _warn_if_trained_on(folder, dataset, chosen)

    with _explaining_memory("Give a small --batch_size, such as 4. The score is the same."):
        evaluation = score(dataset, chosen)
    try:
        folder.write_evaluation(evaluation, step)
    except OSError as error:
        console.warn(f"Could not write eval.json in {folder.path}: {error.strerror}.")
    else:
        del score  # and so its weights
        if record.config.report:
            _report(folder, dataset, evaluation, memory_limit_gb)
    return evaluation
