"""Training a root and its leaves in turn, each through the one loop."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.scaling import fit_scaling
from rootleaf.methods.crbm.stack import Pretraining
from rootleaf.methods.crbm.targets import targets_of
from rootleaf.methods.finetune.experiments import finetune_experiment
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.runs.run_folder import RunFolder
from rootleaf.settings.networks import leaf_model, leaf_network, main_network
from rootleaf.training import loop
from rootleaf.training.experiment import (
    Experiment,
    WarmStart,
    last_steps,
    make_experiment,
    make_learner,
)
from rootleaf.training.run import Run
from rootleaf.training.step import SupervisedLearner

ROOT = -1  # in place of a group's number
_SEED_STRIDE = 1_000_003  # so that no leaf shares its draws with a run that has a nearby seed


class Part(NamedTuple):
    number: int
    of: int


def parse_part(text: str, config: ConfigDict) -> Part:
    """Parts may be counted from 0 or from 1, as job arrays are: 0/N is N/N."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise UserError(f"--part is {text!r}, but must be I/N with I up to N, such as 2/8.")
    if config.hierarchy.kind != "leaves":
        raise UserError("--part shares out a root and its leaves, but this recipe has one network.")
    return Part(int(match[1]), int(match[2]))


def _root_data(dataset: Dataset, taxonomy: Taxonomy) -> Dataset:
    labels = taxonomy.group_of[dataset.labels]
    return dataclasses.replace(dataset, classes=taxonomy.groups, labels=labels, taxonomy=None)


def _leaf_data(dataset: Dataset, taxonomy: Taxonomy, group: int) -> Dataset:
    own = dataset.subset(np.flatnonzero(taxonomy.group_of[dataset.labels] == group))
    classes = [dataset.classes[label] for label in taxonomy.members[group]]
    labels = taxonomy.place_in_group[own.labels]
    return dataclasses.replace(own, classes=classes, labels=labels, taxonomy=None)


def folder_of(run: RunFolder, group: int) -> ModelFolder:
    return run if group == ROOT else run.leaf(group)


def last_steps_of(config: ConfigDict, dataset: Dataset) -> dict[int, int]:
    """Return the step at which each of a run's networks stops, by group."""
    labels, taxonomy = dataset.labels[dataset.splits[TRAIN]], dataset.taxonomy

    def stop(epochs: int, images: int) -> int:
        return last_steps(config, epochs, images, config.batch_size)[1]

    stops = {ROOT: stop(config.epochs, len(labels))}
    if taxonomy and config.hierarchy.kind == "leaves":
        images = np.bincount(taxonomy.group_of[labels]).tolist()
        epochs = config.leaves.epochs or config.epochs
        stops |= {group: stop(epochs, images[group]) for group in taxonomy.groups_with_leaves}
    return stops


class HierarchyTraining:
    """A network that others start from is trained by whichever part needs it first."""

    def __init__(
        self,
        config: ConfigDict,
        dataset: Dataset,
        folder: RunFolder,
        backbone: Variables | None,
        part: Part | None,
    ) -> None:
        assert dataset.taxonomy
        self._config, self._dataset, self._taxonomy = config, dataset, dataset.taxonomy
        self._folder, self._backbone, self._part = folder, backbone, part
        self._root = main_network(config, len(dataset.classes), self._taxonomy)
        self._leaf = leaf_network(config, self._taxonomy)
        self._leaves = self._taxonomy.groups_with_leaves
        self._targets = targets_of(config, self._taxonomy)
        self._alike = leaf_model(config).to_dict() == config.model.to_dict()
        if config.leaves.warm_start == "root" and not self._alike:
            raise UserError("leaves.warm_start is root, but the leaves have another network.")
        self._scaling = (
            backbone["scaling"] if backbone else fit_scaling(config.preprocess.scaling, dataset)
        )
        self._root_filters = self._pretraining(self._root, "root") if self._targets.root else None
        self._leaf_filters = self._root_filters
        if self._targets.leaves and not (self._root_filters and self._alike):
            self._leaf_filters = self._pretraining(self._leaf, "leaves")
        self._trained: dict[int, WarmStart] = {}

    def _pretraining(self, network: Classifier, name: str) -> Pretraining:
        path = self._folder.pretraining / name
        return Pretraining(self._config, network, self._dataset, self._scaling, path)

    def _name(self, group: int) -> str:
        return "the root" if group == ROOT else f"leaf {group + 1}"

    @functools.cached_property
    def _leaf_learner(self) -> SupervisedLearner:
        """Every leaf uses it, and so its compiled programs.

        Its blocks are sized for the median leaf: an accelerator runs a whole block, however few of
        its steps a leaf needs.
        """
        images = self._taxonomy.group_of[self._dataset.labels[self._dataset.splits[TRAIN]]]
        counts = np.bincount(images)
        group = sorted(self._leaves, key=lambda leaf: counts[leaf])[len(self._leaves) // 2]
        data = _leaf_data(self._dataset, self._taxonomy, group)
        return make_learner(self._config, self._leaf, data)

    def _origin(self, group: int) -> tuple[str, float, Callable[[], WarmStart] | None]:
        """Return what a leaf starts from, in words; its learning rate; and that start."""
        settings = self._config.leaves
        rate = settings.learning_rate or self._config.optimizer.learning_rate
        if group in self._targets.leaves:
            return "pretrained filters", rate, self._leaf_filters
        if group not in self._leaves[: settings.from_scratch]:
            source = ROOT if settings.warm_start == "root" else self._leaves[0]
            rate = settings.warm_learning_rate or rate
        elif self._backbone and self._alike:
            source = ROOT  # which has the user's `weights` in it
        else:
            return "scratch", rate, None
        return self._name(source), rate, lambda: self._train(source)

    def _root_experiment(self) -> Experiment:
        config, data = self._config, _root_data(self._dataset, self._taxonomy)
        if self._backbone:
            return finetune_experiment(config, self._folder, self._root, data, self._backbone)
        learner = make_learner(config, self._root, data)
        experiment = make_experiment(config, self._folder, learner, data, self._scaling)
        return dataclasses.replace(experiment, warm_start=self._root_filters)

    def _leaf_experiment(self, group: int) -> Experiment:
        config, data = self._config, _leaf_data(self._dataset, self._taxonomy, group)
        _, rate, warm_start = self._origin(group)
        return dataclasses.replace(
            make_experiment(
                config, self._folder.leaf(group), self._leaf_learner, data, self._scaling
            ),
            seed=(config.seed + _SEED_STRIDE * (group + 1)) % 2**32,
            epochs=config.leaves.epochs or config.epochs,
            learning_rate=rate,
            warm_start=warm_start,
        )

    def _title(self, group: int, data: Dataset) -> str:
        if group == ROOT:
            return f"Root: {len(data.classes):,} groups"
        groups, origin = self._taxonomy.groups, self._origin(group)[0]
        return (
            f"Leaf {group + 1} of {len(groups)}, {groups[group]}: {len(data.classes):,} classes, "
            f"{len(data.splits[TRAIN]):,} images, from {origin}"
        )

    def _train(self, group: int) -> WarmStart:
        if group not in self._trained:
            experiment = self._root_experiment() if group == ROOT else self._leaf_experiment(group)
            with experiment.folder.locked(wait=self._part is not None):
                run = Run(experiment)
                if not run.finished:
                    if experiment.warm_start and not run.step:
                        experiment.warm_start()  # it may train a network, which has its own title
                    console.say(self._title(group, experiment.dataset))
                    (run,) = loop.train([experiment])
            self._trained[group] = run.as_warm_start()
        return self._trained[group]

    def run(self) -> list[str]:
        """Train this part's share, and name the networks that are still unfinished."""
        number, of = self._part or (1, 1)
        stops = last_steps_of(self._config, self._dataset)
        for group in list(stops)[(number - 1) % of :: of]:
            self._train(group)
        steps = {group: folder_of(self._folder, group).checkpoints.latest_step() for group in stops}
        if behind := [group for group, stop in stops.items() if (steps[group] or 0) < stop]:
            return [*map(self._name, behind)]
        for group in stops:  # another part's leaf may have begun from weights that have trained on
            self._train(group)
        return []
