"""Training a recipe in a run folder, or continuing the run that is there."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.api import outcomes
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.input_pipeline.dataset import Dataset, load_dataset
from rootleaf.input_pipeline.groups import Grouping
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION
from rootleaf.input_pipeline.sources.choice import absolute_source, check_exists
from rootleaf.methods.crbm.stack import Pretraining
from rootleaf.methods.crbm.targets import targets_of
from rootleaf.methods.finetune.starting_point import parent_run, resolve_start
from rootleaf.methods.hierarchy.scoring import score_hierarchy
from rootleaf.methods.hierarchy.training import HierarchyTraining, Part, parse_part
from rootleaf.nets.classifier import Variables
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runs.run_folder import Record, RunFolder, settings_of
from rootleaf.runtime import devices, hosts
from rootleaf.settings.checks import check_config
from rootleaf.settings.loading import load_recipe
from rootleaf.settings.networks import check_networks, main_network, parameter_count
from rootleaf.training import dispatching
from rootleaf.training.dispatching import Training
from rootleaf.training.evaluation import Evaluation
from rootleaf.training.fitting import Fitting
from rootleaf.training.task import Task, last_steps

_MEMORY_REMEDY = (
    "Set --config.memory_limit_gb to the memory that is free. "
    "It finds a split of the batch that fits, and keeps batch_size."
)


def _settle_sources(
    name: str, config: ConfigDict, data: PathLike | None, earlier: Record | None
) -> Grouping | None:
    """Make the paths absolute. A continued run remembers its sources, and its groups."""
    source = data or config.data or (earlier.source if earlier else "")
    if not source:
        raise UserError(f"The recipe {name} needs --data. {config.data_hint}".strip())
    config.data = absolute_source(source)
    check_exists(config.data)
    config.groups = config.groups and absolute_source(config.groups)
    unlabelled = config.pretrain.data or (earlier.config.pretrain.data if earlier else "")
    config.pretrain.data = unlabelled and absolute_source(unlabelled)
    if not earlier or config.groups:
        return None
    config.levels, config.groups = config.levels or earlier.config.levels, earlier.config.groups
    if config.groups and earlier.taxonomy:
        return Grouping.recorded(earlier.classes, earlier.taxonomy)
    return None


def _announce(config: ConfigDict, dataset: Dataset) -> None:
    counts = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.splits.items())
    groups = f" in {len(dataset.taxonomy.groups):,} groups" if dataset.taxonomy else ""
    console.say(f"Data: {dataset.source}, {len(dataset.classes):,} classes{groups}; {counts}")
    if len(dataset.splits) == 1:
        console.warn("No image is held out, so there will be no score.")
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    role = "Root network" if config.hierarchy.kind == "leaves" else "Network"
    start = f", from {config.weights}" if config.weights else ""
    start += ", training only the head" if config.freeze == "true" else ""
    console.say(
        f"{role}: {config.model.name}, {parameter_count(network, config.image_size):,} "
        f"parameters, {config.image_size} px{start}"
    )


def _record(name: str, config: ConfigDict, dataset: Dataset, folder: RunFolder) -> None:
    """Write run.json. It keeps the longer plan, if the run is already past this one."""
    step = folder.checkpoints.latest_step() or 0
    _, stop = last_steps(config, config.epochs, len(dataset.splits[TRAIN]))
    if step > stop:
        console.warn(f"The run is past step {stop:,}. For a shorter one, give another --workdir.")
        config, longer = copy.deepcopy(config), folder.read().config
        config.epochs, config.max_steps = longer.epochs, longer.max_steps
    folder.write(name, config, dataset)


def _train_one_network(
    name: str, config: ConfigDict, dataset: Dataset, folder: RunFolder, backbone: Variables | None
) -> Training[Evaluation | None]:
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    task = Task(config, network, dataset, backbone)
    start = None
    if targets_of(config, None).root:
        start = Pretraining(config, network, dataset, task.scaling, folder.pretraining / "root")
    _record(name, config, dataset, folder)
    fitting = Fitting(task, folder, start)
    if fitting.finished:
        console.say(
            f"The run is already at step {fitting.tally.step:,}; there is nothing to train."
        )
    yield from fitting.run()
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
    if part:
        with ModelFolder(folder.path / ".parts").locked(wait=True):
            if other := folder.earlier_run():  # it may have begun since we looked
                folder.check_config(other, config)
                folder.check_data(other, dataset)
            _record(name, config, dataset, folder)
            folder.leaves.mkdir(exist_ok=True)  # from now on, the record binds the other parts
    else:
        _record(name, config, dataset, folder)
    if unfinished := training.run():
        console.say(f"This part is done. Other parts have still to train {some(unfinished)}.")
        return None
    split = dataset.first_of(TEST, VALIDATION)
    if split is None:
        return None
    hierarchy = RootAndLeaves(folder, folder.read(), config.memory_limit_gb)
    return score_hierarchy(hierarchy, dataset, split)


@contextlib.contextmanager
def _own_folder(workdir: PathLike) -> Iterator[RunFolder]:
    """Only the first host has the run folder, so the hosts need no disk in common."""
    if hosts.is_leader():
        yield RunFolder(workdir)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield RunFolder(scratch)


def _train_in(
    folder: RunFolder, name: str, config: ConfigDict, data: PathLike | None, part: Part | None
) -> Training[Evaluation | None]:
    earlier = folder.earlier_run()
    grouping = _settle_sources(name, config, data, earlier)
    devices.cache_compilation()
    devices.check_batch_size(config.batch_size)
    if not config.weights:  # before the lock makes a folder
        check_networks(config)
    with contextlib.nullcontext() if part else folder.locked():
        if not part:
            if not earlier and folder.earlier_run():
                folder.refuse(["another process began one just now"])
            folder.checkpoints.set_aside_damaged()
        backbone = resolve_start(config, folder, earlier)
        check_networks(config)
        if earlier:
            folder.check_config(earlier, config)
        devices.announce(config.precision)
        dataset = load_dataset(config.data, config, grouping=grouping)
        if earlier:
            folder.check_data(earlier, dataset)
        elif parent := parent_run(config):
            outcomes.warn_if_trained_on(parent, dataset, VALIDATION, TEST)
        if hosts.count() > 1:
            groups = json.dumps(dataset.taxonomy and dataset.taxonomy.group_names)
            shared = {"the data": dataset.fingerprint() + groups, "devices": devices.count()}
            shared |= {f: config[f] for f in ("max_steps", "log_every_steps", "memory_limit_gb")}
            hosts.check_alike(settings_of(config) | shared)

        _announce(config, dataset)
        if config.hierarchy.kind == "leaves":
            evaluation = _train_hierarchy(name, config, dataset, folder, backbone, part)
        else:
            evaluation = yield from _train_one_network(name, config, dataset, folder, backbone)
        if evaluation:
            folder.write_evaluation(evaluation, folder.checkpoints.latest_step())
        if config.report and hosts.is_leader() and (evaluation or not part):
            outcomes.report(folder, dataset, evaluation, config.memory_limit_gb)
    console.say(f"Run folder: {folder.path}")
    return evaluation


def train_config(
    name: str,
    config: ConfigDict,
    data: PathLike | None,
    workdir: PathLike | None,
    part: str | None = None,
) -> Evaluation | None:
    check_config(config)
    share = parse_part(part, config) if part else None
    if hosts.count() > 1 and (config.hierarchy.kind == "leaves" or config.pretrain.targets):
        raise UserError(
            "Hosts train one network together, without pretraining. "
            "To spread a root and its leaves over machines, give each a --part."
        )
    with (
        _own_folder(workdir or Path("runs", name)) as folder,
        hosts.noticing_losses(),
        outcomes.explaining_faults(folder, _MEMORY_REMEDY),
    ):
        return dispatching.alone(_train_in(folder, name, config, data, share))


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


def train_seeds(
    name: str,
    config: ConfigDict,
    data: PathLike | None,
    workdir: PathLike | None,
    part: str | None,
    seeds: Sequence[int],
    together: bool,
) -> list[Path]:
    """Train a run for each seed, in turn or `together`, and return their folders."""
    parent = RunFolder(workdir or Path("runs", name))
    if parent.earlier_run():
        parent.refuse(["it has one seed, and --seeds needs a folder for several"])
    check_config(config)
    runs = {parent.path / f"seed-{seed}": copy.deepcopy(config) for seed in seeds}
    for seed, own in zip(seeds, runs.values(), strict=True):
        own.seed = seed
    if not together:
        for folder, own in runs.items():
            console.say(f"Seed {own.seed}")
            train_config(name, own, data, folder, part)
    elif part or hosts.count() > 1 or config.hierarchy.kind == "leaves" or config.memory_limit_gb:
        raise UserError("--together is for one network on one host, with no memory_limit_gb.")
    else:
        with outcomes.explaining_faults(parent, "Drop --together, or give fewer seeds."):
            trainings = [_train_in(RunFolder(f), name, own, data, None) for f, own in runs.items()]
            dispatching.together(trainings)
    return [*runs]
