"""Training a recipe in a run folder, or continuing the run that is there."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.api import outcomes
from rootleaf.api.preparation import Job, open_job, write_record
from rootleaf.errors import UserError, some
from rootleaf.files import PathLike
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.input_pipeline.listing import TEST, VALIDATION
from rootleaf.input_pipeline.sources.choice import Source
from rootleaf.methods.crbm.stack import Pretraining
from rootleaf.methods.crbm.targets import targets_of
from rootleaf.methods.finetune.experiments import finetune_experiment
from rootleaf.methods.hierarchy.group_loss import loss_with_groups
from rootleaf.methods.hierarchy.scoring import score_hierarchy
from rootleaf.methods.hierarchy.training import HierarchyTraining, Part, parse_part
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import hosts, memory
from rootleaf.settings.loading import Recipe, load_recipe
from rootleaf.settings.networks import main_network
from rootleaf.training import loop
from rootleaf.training.evaluation import Evaluation, Evaluator
from rootleaf.training.experiment import Experiment, make_experiment, make_learner
from rootleaf.training.run import Run

_MEMORY_REMEDY = (
    "Set --config.memory_limit_gb to the memory that is free. "
    "It finds a split of the batch that fits, and keeps batch_size."
)


def train(
    recipe: PathLike | ConfigDict,
    data: Source | None = None,
    workdir: PathLike | None = None,
    part: str | None = None,
    **overrides: Any,
) -> Evaluation | None:
    """Train `recipe` in `workdir`, or continue the run there, and return its score.

    `data` is a path or a name, `(images, labels)`, or a dict of such pairs by split.
    `overrides` are config fields, such as `epochs=5` or `optimizer={"learning_rate": 0.01}`.
    `part`, such as "2/8", trains that share of a hierarchy's networks.
    """
    loaded = load_recipe(recipe, overrides)
    return train_recipes({Path(workdir or Path("runs", loaded.name)): loaded}, data, part)[0]


def train_recipes(
    recipes: dict[Path, Recipe], data: Source | None, part: str | None = None
) -> list[Evaluation | None]:
    """Train each recipe in its folder. Several differ only in their seed, and train together."""
    memory.use_one_heap()
    workdir, first = next(iter(recipes.items()))
    config = first.config
    share = parse_part(part, config) if part else None
    has_leaves = config.hierarchy.kind == "leaves"
    if hosts.count() > 1 and (has_leaves or config.pretrain.targets):
        raise UserError(
            "Hosts train one network together, without pretraining. "
            "To spread a root and its leaves over machines, give each a --part."
        )
    remedy = _MEMORY_REMEDY
    if len(recipes) > 1:
        remedy = "Drop --together, or give fewer seeds."
        if has_leaves or hosts.count() > 1 or config.memory_limit_gb:
            raise UserError("--together is for one network on one host, with no memory_limit_gb.")

    with contextlib.ExitStack() as stack:
        stack.enter_context(hosts.explaining_lost_hosts())
        stack.enter_context(outcomes.explaining_faults(RunFolder(workdir), remedy))
        jobs = [
            stack.enter_context(open_job(recipe, data, path, is_shared=share is not None))
            for path, recipe in recipes.items()
        ]
        scores = [_train_hierarchy(jobs[0], share)] if has_leaves else _train_networks(jobs)
        return [_conclude(job, score) for job, score in zip(jobs, scores, strict=True)]


def _conclude(job: Job, score: Evaluation | None) -> Evaluation | None:
    folder, config = job.folder, job.config
    if score:
        score = outcomes.with_leaks(score, job.dataset, job.dataset.samples)
        folder.write_evaluation(score.as_dict(), folder.steps(), is_own=True)
    if config.report and hosts.is_leader() and (score or not job.is_shared):
        outcomes.report(folder, job.dataset, score, config.memory_limit_gb)
    console.say(f"Run folder: {folder.path}")
    return score


def _experiment(job: Job) -> Experiment:
    config, folder, dataset = job.config, job.folder, job.dataset
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    loss = loss_with_groups(config, dataset.taxonomy)
    is_pretrained = targets_of(config, None).root
    if job.backbone:
        return finetune_experiment(config, folder, network, dataset, job.backbone, loss)
    learner = make_learner(config, network, dataset, loss)
    experiment = make_experiment(config, folder, learner, dataset)
    if is_pretrained:
        filters = Pretraining(
            config, network, dataset, experiment.scaling, folder.pretraining / "root"
        )
        return dataclasses.replace(experiment, warm_start=filters)
    return experiment


def _train_networks(jobs: Sequence[Job]) -> list[Evaluation | None]:
    experiments = [_experiment(job) for job in jobs]
    for job in jobs:
        write_record(job)
    # Their data may be split differently, but they must lay their batches out alike.
    learner = experiments[0].learner
    runs = loop.train([dataclasses.replace(own, learner=learner) for own in experiments])
    return [_final_score(job, run) for job, run in zip(jobs, runs, strict=True)]


def _final_score(job: Job, run: Run) -> Evaluation | None:
    """Score the test split, or else the validation split. Only this score has every test view."""
    if run.finished:
        console.say(f"The run is already at step {run.step:,}; there is nothing to train.")
    if run.progress.best:
        console.say(
            f"The model is that of epoch {run.progress.best['epoch']}, the best on validation."
        )
    config, dataset = job.config, job.dataset
    split = dataset.first_of(TEST, VALIDATION)
    if run.progress.best and split == VALIDATION:
        console.warn("These images also chose the epoch, so their score is optimistic.")
    if split is None or config.test_views == 1:
        return run.kept_model().score(split) if split else None
    network = main_network(config, len(dataset.classes), dataset.taxonomy)
    model = run.experiment.to_model(run.kept_model().variables)
    return Evaluator(network, run.learner.eval_batch_size)(model, dataset, split)


def _train_hierarchy(job: Job, part: Part | None) -> Evaluation | None:
    training = HierarchyTraining(job.config, job.dataset, job.folder, job.backbone, part)
    write_record(job)
    if unfinished := training.run():
        console.say(f"This part is done. Other parts have still to train {some(unfinished)}.")
        return None
    split = job.dataset.first_of(TEST, VALIDATION)
    if split is None:
        return None
    hierarchy = RootAndLeaves(job.folder, job.folder.read(), job.config.memory_limit_gb)
    return score_hierarchy(hierarchy, job.dataset, split)
