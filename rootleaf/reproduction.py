"""Running a paper's whole table, and setting our figures beside the paper's."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.api.training import train_recipes
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.methods.hierarchy.training import ROOT, folder_of, last_steps_of
from rootleaf.reports.tables import table
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices, memory
from rootleaf.settings.checks import check_config
from rootleaf.settings.data import load_for
from rootleaf.settings.loading import Recipe, load_recipe
from rootleaf.settings.networks import check_networks, leaf_network, main_network
from rootleaf.settings.resolving import resolve
from rootleaf.training.experiment import make_experiment, make_learner
from rootleaf.training.timing import seconds_per_step


class Paper(NamedTuple):
    """Accuracies are percentages. None is a figure that the paper does not give."""

    recipes: dict[str, dict[str, float | None]]  # for each recipe, by the name of the measure
    baselines: dict[str, float | None] = {}  # noqa: RUF012
    changes: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - more logging, and the same training


_NORMS = {"log_gradient_norms": True}

PAPERS = {
    "aamir": Paper(
        {"simple_cnn": {"top1": 78.29}, "simple_cnn_table2": {"top1": None}},
        {
            "softmax": 40.76,
            "knn_l1": 38.6,
            "knn_l2": None,
            "knn5_l2": None,
            "patternnet": 41.325,
            "linear_svm": 33.54,
            "rbf_svm": 55.22,
            "shallow": 75.86,
        },
    ),
    "nie": Paper(
        {
            "resnet20_plain": {"train_accuracy": 90.3, "top1": 74.6},
            "resnet20": {"train_accuracy": 98.2, "top1": 90.1},
            "resnet56": {"train_accuracy": 98.4, "top1": 91.3},
            "resnet110": {"train_accuracy": 98.1, "top1": 93.39},
            "resnet164": {"train_accuracy": 99.2, "top1": 94.2},
        }
    ),
    "nguyen": Paper(
        {
            "resvgg16": {"train_accuracy": 86.1, "train_loss": 0.37, "top1": 85.4, "loss": 0.39},
            "resnet50": {
                "train_accuracy": 86.4,
                "train_loss": 0.38,
                "top1_before_reestimation": 75.9,
                "top1": None,
            },
            "vgg16": {"train_accuracy": None, "top1": None},
        },
        changes={"resvgg16": _NORMS, "vgg16": _NORMS, "resnet50": {"reestimate_batch_norm": True}},
    ),
    "katole": Paper(
        {
            "hierarchy_10k": {"best_leaf_top5": 96.8}
            | dict.fromkeys(("group_top1", "routed_top1", "routed_top5", "top1", "top5"))
        }
    ),
}


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("hours", 3600), ("minutes", 60)
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    return f"{seconds / size:,.0f} {name}"


def _seconds_left(config: ConfigDict, dataset: Dataset, folder: RunFolder) -> float:
    left = {
        group: max(stop - (folder_of(folder, group).checkpoints.latest_step() or 0), 0)
        for group, stop in last_steps_of(config, dataset).items()
    }
    work = [(main_network(config, len(dataset.classes), dataset.taxonomy), left.pop(ROOT))]
    if dataset.taxonomy and left:
        work.append((leaf_network(config, dataset.taxonomy), sum(left.values())))
        # Any labels will do for timing, if they fit both heads.
        labels = dataset.labels % 2
        dataset = dataclasses.replace(dataset, classes=["a", "b"], labels=labels, taxonomy=None)
    seconds = 0.0
    for network, steps in work:
        if steps:
            learner = make_learner(config, network, dataset)
            seconds += steps * seconds_per_step(make_experiment(config, folder, learner, dataset))
    return seconds


def _measures(folder: RunFolder) -> dict[str, float | None]:
    epochs = [point for point in folder.read_metrics() if "train_accuracy" in point]
    found = (epochs[-1] if epochs else {}) | {"loss": None} | (folder.read_own_score() or {})
    if taxonomy := folder.read().taxonomy:
        logs = (folder.leaf(group).read_metrics() for group in taxonomy.groups_with_leaves)
        last = [point for log in logs for point in log[-1:]]
        top5 = [v for point in last for key, v in point.items() if key.endswith("_top5")]
        found["best_leaf_top5"] = max(top5, default=None)
    return found


class Reproduction:
    def __init__(
        self, paper: str, data: str | None, workdir: PathLike | None, overrides: Mapping[str, Any]
    ) -> None:
        memory.use_one_heap()
        self._paper, self._overrides = PAPERS[paper], overrides
        self._folder = Path(workdir or Path("runs", paper))
        first, config, *_ = self._load(next(iter(self._paper.recipes)))
        self._source = data or config.data
        if not self._source:
            raise UserError(f"The recipe {first} needs --data. {config.data_hint}")

    def _load(self, name: str) -> Recipe:
        recipe = load_recipe(name, {**self._paper.changes.get(name, {}), **self._overrides})
        check_config(recipe.config)
        check_networks(recipe.config)
        devices.check_batch_size(recipe.config.batch_size)
        return recipe

    def estimate(self) -> str:
        devices.cache_compilation()
        times = {}
        for name, config, *_ in map(self._load, self._paper.recipes):
            console.say(f"Timing {name}")
            dataset = load_for(config, self._source)
            config = resolve(config, dataset.source)
            times[name] = _seconds_left(config, dataset, RunFolder(self._folder / name))
        rows = [
            [name, _duration(s)] for name, s in [*times.items(), ("in all", sum(times.values()))]
        ]
        others = ", and the baselines," if self._paper.baselines else ""
        return (
            f"{table([['recipe', 'training left'], *rows])}\n"
            f"Scoring{others} and any pretraining come on top. A repeat of the command resumes."
        )

    def run(self) -> str:
        rows = [["", "measure", "ours", "paper"]]
        if self._paper.baselines:
            from rootleaf.methods.baselines.running import run_baselines

            methods = [*self._paper.baselines]
            for name, score in run_baselines(
                self._source, self._folder / "baselines", methods
            ).items():
                rows.append(_row(name, "top1", score.top1, self._paper.baselines[name]))
        for recipe, figures in self._paper.recipes.items():
            train_recipes({self._folder / recipe: self._load(recipe)}, self._source)
            ours = _measures(RunFolder(self._folder / recipe))
            rows += [_row(recipe, key, ours.get(key), theirs) for key, theirs in figures.items()]
        changed = ", ".join(f"{field}={value}" for field, value in self._overrides.items())
        notes = [f"Data: {self._source}"]
        if changed:
            notes.append(f"Not the paper's settings: {changed}")
        return "\n".join([table(rows), "", *notes])


def _row(name: str, measure: str, ours: float | None, theirs: float | None) -> list[str]:
    is_loss = measure.endswith("loss")
    mine = "" if ours is None else f"{ours:.3f}" if is_loss else f"{ours:.2%}"
    return [name, measure, mine, "" if theirs is None else f"{theirs:g}{'' if is_loss else '%'}"]
