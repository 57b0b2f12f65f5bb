"""A run's folder: what it records, and whether a command continues the run in it."""

import contextlib
import csv
import dataclasses
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rootleaf.errors import UserError, some
from rootleaf.files import PathLike, unescape_cell, write_csv, write_json
from rootleaf.input_pipeline.dataset import Dataset, Placed, decoder_for
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.nets.classifier import Classifier
from rootleaf.runs.formats import FORMAT_VERSION, own_score_in, progress_in_record, upgraded_record
from rootleaf.runs.model_folder import ELSEWHERE, ModelFolder
from rootleaf.settings.data import learns_groups
from rootleaf.settings.fields import READING_FIELDS, flatten
from rootleaf.settings.networks import leaf_network, main_network

# These may differ when a run is continued.
_FREE_FIELDS = {
    "max_steps",
    "data",
    "data_hint",
    *READING_FIELDS,
    "groups",
    "pretrain.data",
    "log_every_steps",
    "checkpoint_every_seconds",
    "residence",
    "report",
    "cache_limit_gb",
    "memory_limit_gb",
}
_PACKAGES = ("rootleaf", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")


def _plain(config: ConfigDict) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict()))


def settings_of(config: ConfigDict) -> dict[str, Any]:
    """Return the fields that make a run what it is, under dotted names."""
    return {k: v for k, v in flatten(_plain(config)).items() if k not in _FREE_FIELDS}


@dataclasses.dataclass(frozen=True)
class Record:
    """What run.json says."""

    recipe: str
    config: ConfigDict
    classes: list[str]
    source: str
    fingerprint: str
    taxonomy: Taxonomy | None
    progress: dict[str, Any]  # what older checkpoints leave to run.json
    parent: str  # the run that `weights` named, as a whole path
    folder: Path

    def parent_run(self) -> "RunFolder | None":
        """Return the run that this one began from, if there was one and it is still there."""
        return find_run(self.parent)

    @property
    def network(self) -> Classifier:
        return main_network(self.config, len(self.classes), self.taxonomy, [self.folder])

    @property
    def leaf_network(self) -> Classifier:
        assert self.taxonomy
        return leaf_network(self.config, self.taxonomy, [self.folder])


class RunFolder(ModelFolder):
    """It is also the folder of the run's only network, or of its root."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.leaves, self.pretraining = self.path / "leaves", self.path / "pretrain"
        self._record = self.path / "run.json"
        self._split = self.path / "split.csv"
        self._evaluation = self.path / "eval.json"
        self._own_score = self.path / "score.json"
        self.report = self.path / "report.html"

    def leaf(self, group: int) -> ModelFolder:
        return ModelFolder(self.leaves / str(group + 1))

    def read(self) -> Record:
        if not self._record.is_file():
            problem = "holds no run.json" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} {problem}. Give the --workdir of a trained run.")
        try:
            content = json.loads(self._record.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.path} has format version {content['format_version']}, and this "
                    f"rootleaf reads up to {FORMAT_VERSION}. Upgrade rootleaf."
                )
            content = upgraded_record(content)
            return Record(
                content["recipe"],
                ConfigDict(content["config"]),
                content["classes"],
                content["data"]["source"],
                content["data"]["fingerprint"],
                Taxonomy(**content["taxonomy"]) if content["taxonomy"] else None,
                progress_in_record(content),
                content["parent"],
                self.path,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self._record} is damaged, or is not ours: {error}") from error

    def read_progress(self) -> dict[str, Any]:
        progress = super().read_progress()
        return self.read().progress | progress if progress else {}

    def earlier_run(self) -> Record | None:
        """Return the run already here, if any. Refuse a folder whose files we would replace."""
        if self._record.exists():
            record = self.read()
            # A start that failed before its first step, say for memory, left nothing to protect.
            stepped = self.metrics.exists() and self.metrics.stat().st_size > 0
            staged = self.leaves.exists() or any(self.pretraining.glob("*/*/state/[0-9]*"))
            return record if stepped or staged or self.checkpoints.latest_step() else None
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--workdir must be a folder, but {self.path} is a file.")
        ours = (self.checkpoints.folder, self.metrics, self.curves, self._split, self._evaluation)
        stages = self.leaves, self.pretraining, self._own_score
        if clashes := [p.name for p in (*ours, *stages, self.report) if p.exists()]:
            raise UserError(f"{self.path} holds {clashes[0]}, but no run.json. {ELSEWHERE}")
        return None

    def refuse(self, differences: list[str], hint: str = "") -> None:
        if differences:
            lines = "".join(f"  {line}\n" for line in differences)
            raise UserError(f"{self.path} holds a different run:\n{lines}{hint}{ELSEWHERE}")

    def check_config(self, earlier: Record, config: ConfigDict) -> None:
        old, new = settings_of(earlier.config), settings_of(config)
        free = {"epochs", "leaves.epochs"} if config.schedule.kind == "constant" else set()
        changed = [k for k in sorted((old.keys() | new.keys()) - free) if old.get(k) != new.get(k)]
        self.refuse(
            [f"{name} was {old.get(name)!r}, and is now {new.get(name)!r}" for name in changed],
            "The schedule depends on epochs; max_steps stops a run early and can be raised.\n"
            if changed == ["epochs"]
            else "",
        )

    def check_data(self, earlier: Record, dataset: Dataset) -> None:
        if earlier.fingerprint != dataset.fingerprint():
            old = {(s.digest, s.label, s.given_split): s.path for s in self.read_split()}
            new = {(s.digest, s.label, s.given_split): s.path for s in dataset.samples}
            changes = [
                f"{len(keys):,} {verb}, such as {min(paths[key] for key in keys)}"
                for verb, keys, paths in (
                    ("new", new.keys() - old, new),
                    ("gone", old.keys() - new, old),
                )
                if keys
            ]
            change = "; ".join(changes) or "in its counts or classes"
            moved = earlier.source != dataset.source
            hint = f"To continue it, give --data={earlier.source}\n" if moved else ""
            self.refuse([f"the data has changed: {change}"], hint)
        if learns_groups(earlier.config) and earlier.taxonomy and dataset.taxonomy:
            then, now = earlier.taxonomy.group_names, dataset.taxonomy.group_names
            names = [name for name, a, b in zip(dataset.classes, then, now, strict=True) if a != b]
            if names:
                self.refuse([f"these classes have changed group: {some(names)}"])

    def write(self, recipe: str, config: ConfigDict, dataset: Dataset) -> None:
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        content = {
            "format_version": FORMAT_VERSION,
            "recipe": recipe,
            "config": _plain(config),
            "classes": dataset.classes,
            "preprocessing": dataclasses.asdict(decoder_for(config))
            | {"centre_crop": config.image_size, "scaling": config.preprocess.scaling},
            "data": {
                "source": dataset.source,
                "fingerprint": dataset.fingerprint(),
                "counts": {split: len(rows) for split, rows in dataset.splits.items()},
                "skipped": [skipped._asdict() for skipped in dataset.skipped],
            },
            "taxonomy": dataset.taxonomy and dataclasses.asdict(dataset.taxonomy),
            "versions": versions,
        }
        earlier = self.earlier_run()
        parent = find_run(config.weights)
        content["parent"] = str(parent.path) if parent else ""
        if earlier:
            content |= {"parent": earlier.parent} | earlier.progress
        write_json(self._record, content)
        write_csv(self._split, Placed._fields, sorted(dataset.samples))

    def read_split(self) -> list[Placed]:
        try:
            with self._split.open(encoding="utf-8", newline="") as file:
                return [Placed(*map(unescape_cell, row)) for row in csv.reader(file)][1:]
        except (OSError, TypeError, ValueError) as error:
            raise UserError(
                f"{self._split} is missing or was edited ({error}). Restore it from a copy."
            ) from error

    def steps(self) -> dict[str, Any]:
        """Say how far the run has got, for telling later whether a score is still its model's."""
        steps = {"step": self.checkpoints.latest_step()}
        if leaves := [ModelFolder(path) for path in self.leaves.glob("*")]:
            steps["leaf_steps"] = sum(leaf.checkpoints.latest_step() or 0 for leaf in leaves)
        return steps

    def write_evaluation(self, scores: dict[str, Any], steps: dict[str, Any], is_own: bool) -> None:
        """eval.json is the last score of any kind. The run's own is also kept apart."""
        content = scores | steps
        own = content if is_own else self.read_own_score()
        if own:
            write_json(self._own_score, own)
        write_json(self._evaluation, content)

    def read_own_score(self) -> dict[str, Any] | None:
        """Return the score on the run's own held-out images, unless it has trained on since."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            if self._own_score.exists():
                score = json.loads(self._own_score.read_bytes())
            else:
                last, record = (
                    json.loads(f.read_bytes()) for f in (self._evaluation, self._record)
                )
                score = own_score_in(last, record)
            if score and all(score.get(name, now) == now for name, now in self.steps().items()):
                return score
        return None


def find_run(path: str) -> RunFolder | None:
    """Return the run at `path`, which may instead be empty, a file or a name on a hub."""
    return RunFolder(path) if path and Path(path, "run.json").expanduser().exists() else None
