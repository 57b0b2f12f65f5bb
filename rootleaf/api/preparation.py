"""What comes before training: the folder's lock, the resolved config, the data and the record."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.api import outcomes
from rootleaf.errors import UserError
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.groups import Grouping, read_groups
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION
from rootleaf.input_pipeline.saved_split import Placed
from rootleaf.input_pipeline.sources.choice import Source, absolute_source, check_exists
from rootleaf.methods.finetune.weights import find_weights
from rootleaf.nets.classifier import Variables
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runs.run_folder import Record, RunFolder, find_run, settings_of
from rootleaf.runtime import devices, hosts
from rootleaf.settings import parts
from rootleaf.settings.checks import check_config, check_none_ignored
from rootleaf.settings.data import load_for
from rootleaf.settings.fields import flatten
from rootleaf.settings.loading import Recipe
from rootleaf.settings.networks import check_networks, main_network, parameter_count
from rootleaf.settings.resolving import resolve
from rootleaf.training.experiment import last_steps

_PART_FIELDS = "model.name", "leaves.model.name", "loss", "augment.extra", "optimizer.name"


class Job(NamedTuple):
    """A recipe that is ready to train."""

    name: str
    config: ConfigDict  # resolved, and frozen
    folder: RunFolder
    dataset: Dataset
    backbone: Variables | None  # from `weights`
    is_shared: bool  # with other processes, each of which trains a part of a hierarchy


def import_parts(config: ConfigDict, beside: Path | None, *runs: RunFolder | None) -> None:
    """Import the user's own parts, so that from now on they are found by their names alone."""
    fields = flatten(config)
    for field in _PART_FIELDS:
        if parts.is_custom(fields[field]):
            parts.find(field, fields[field], [run.path for run in runs if run], beside)


def _grouping(recipe: ConfigDict, earlier: Record | None) -> Grouping | None:
    if recipe.groups:
        return read_groups(absolute_source(recipe.groups))
    if earlier and earlier.config.groups and earlier.taxonomy:
        return Grouping.recorded(earlier.classes, earlier.taxonomy)
    return None


def _check_hosts_agree(config: ConfigDict, dataset: Dataset) -> None:
    groups = json.dumps(dataset.taxonomy and dataset.taxonomy.group_names)
    shared = {"the data": dataset.fingerprint() + groups, "devices": devices.count()}
    shared |= {
        field: config[field] for field in ("max_steps", "log_every_steps", "memory_limit_gb")
    }
    shared["the precision"] = str(devices.compute_dtype(config.precision))
    hosts.check_alike(settings_of(config) | shared)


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


def _prepare(recipe: Recipe, data: Source | None, folder: RunFolder, is_shared: bool) -> Job:
    earlier = folder.earlier_run()
    if data is None:
        data = recipe.config.data or (earlier.source if earlier else "")
    if isinstance(data, str) and not data:
        raise UserError(f"The recipe {recipe.name} needs --data. {recipe.config.data_hint}".strip())
    source = absolute_source(data)
    check_exists(source)
    if not is_shared:
        folder.checkpoints.set_aside_damaged()

    weights, parent = find_weights(recipe.config, folder, earlier), find_run(recipe.config.weights)
    grouping = _grouping(recipe.config, earlier)
    fields = hosts.from_leader(lambda: json.dumps(earlier.config.to_dict() if earlier else {}))
    stored = ConfigDict(json.loads(fields)) or None  # only the first host has the folder
    config = resolve(recipe.config, source, grouping, stored, weights.config if weights else None)
    if earlier:
        folder.check_config(earlier, config)
    elif not stored:
        check_none_ignored(recipe.config, config, recipe.overridden)
    import_parts(config, recipe.folder, folder, parent)
    check_networks(config)
    backbone = weights.backbone() if weights else None
    devices.announce(config.precision)

    rows = hosts.from_leader(lambda: [list(row) for row in folder.read_split()] if earlier else [])
    dataset = load_for(config, data, grouping, [Placed(*row) for row in rows])
    if earlier:
        folder.check_data(earlier, dataset)
    elif parent:
        outcomes.warn_if_trained_on(parent, dataset, VALIDATION, TEST)
    if config.keep == "best" and VALIDATION not in dataset.splits:
        raise UserError(
            "keep is best, but there are no validation images, and the test split must not choose "
            "a model. Hold some out with --config.split.validation_fraction=0.1"
        )
    if hosts.count() > 1:
        _check_hosts_agree(config, dataset)
    _announce(config, dataset)
    return Job(recipe.name, config, folder, dataset, backbone, is_shared)


@contextlib.contextmanager
def open_job(recipe: Recipe, data: Source | None, workdir: Path, is_shared: bool) -> Iterator[Job]:
    """Make a recipe ready to train, and hold its folder meanwhile."""
    check_config(recipe.config)
    devices.cache_compilation()
    devices.check_batch_size(recipe.config.batch_size)
    with contextlib.ExitStack() as stack:
        if not hosts.is_leader():  # so the hosts need no disk in common
            workdir = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = RunFolder(workdir)
        folder.earlier_run()  # refuses a folder that is not ours, before the lock writes in it
        if not is_shared:
            stack.enter_context(folder.locked())
        yield _prepare(recipe, data, folder, is_shared)


def _write(job: Job) -> None:
    """run.json keeps the longer plan, if the run is already past this one."""
    config, folder, fields = job.config, job.folder, job.config.to_dict()
    _, stop = last_steps(config, config.epochs, len(job.dataset.splits[TRAIN]), config.batch_size)
    if (folder.checkpoints.latest_step() or 0) > stop:
        console.warn(f"The run is past step {stop:,}. For a shorter one, give another --workdir.")
        longer = folder.read().config
        fields |= {"epochs": longer.epochs, "max_steps": longer.max_steps}
    folder.write(job.name, ConfigDict(fields), job.dataset)


def write_record(job: Job) -> None:
    folder = job.folder
    if not job.is_shared:
        _write(job)
        return
    with ModelFolder(folder.path / ".parts").locked(wait=True):
        if other := folder.earlier_run():  # another part may have begun since we looked
            folder.check_config(other, job.config)
            folder.check_data(other, job.dataset)
        _write(job)
        folder.leaves.mkdir(exist_ok=True)  # from now on, the record binds the other parts
