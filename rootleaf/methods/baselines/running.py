"""Running the baselines on a source, and keeping their scores so that a repeat continues."""

import functools
import json
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from rootleaf import console
from rootleaf.configs import base
from rootleaf.errors import UserError, suggestion
from rootleaf.files import PathLike, check_output, write_json
from rootleaf.input_pipeline.dataset import Dataset, load_dataset
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION
from rootleaf.methods.baselines import classical
from rootleaf.methods.baselines.neighbours import knn
from rootleaf.methods.baselines.patternnet import patternnet
from rootleaf.methods.baselines.problem import Outcome, Problem
from rootleaf.methods.baselines.shallow import shallow

METHODS: dict[str, Callable[[Problem], Outcome]] = {
    "softmax": classical.softmax,
    "knn_l1": functools.partial(knn, k=1, norm=1),
    "knn_l2": functools.partial(knn, k=1, norm=2),
    "knn5_l2": functools.partial(knn, k=5, norm=2),
    "patternnet": patternnet,
    "linear_svm": classical.linear_svm,
    "rbf_svm": classical.rbf_svm,
    "shallow": shallow,
}

_IMAGE_SIZES = range(8, 65)
_MOST_VALUES = 500_000_000  # they are all in memory, as floats: some 160,000 images at 32 px


class Score(NamedTuple):
    top1: float
    split: str
    images: int
    seconds: float
    settings: dict[str, Any]


def _problem(dataset: Dataset, split: str) -> Problem:
    if len(dataset.samples) * np.prod(dataset.input_shape) > _MOST_VALUES:
        raise UserError(
            f"{len(dataset.samples):,} images at {dataset.input_shape[0]} px are over the limit "
            f"of {_MOST_VALUES:,} pixel values. Lower --image_size, or use fewer images."
        )
    rows = dataset.splits[TRAIN]
    problem = Problem(dataset.read(rows), dataset.labels[rows], dataset.read(dataset.splits[split]))
    if len(set(problem.labels[: problem.cut].tolist())) < 2:
        raise UserError(f"{dataset.source} has too few training images to tune on.")
    return problem


def run_baselines(
    data: PathLike, workdir: PathLike, methods: Sequence[str] | None = None, image_size: int = 32
) -> dict[str, Score]:
    for name in methods or ():
        if name not in METHODS:
            raise UserError(
                f"There is no baseline {name!r}.{suggestion(name, METHODS)} "
                f"The baselines are {', '.join(METHODS)}."
            )
    if image_size not in _IMAGE_SIZES:
        raise UserError(f"image_size is {image_size}, but the baselines take 8 to 64.")
    config = base.get_config()
    config.image_size = image_size
    dataset = load_dataset(data, config)
    split = dataset.first_of(TEST, VALIDATION)
    if split is None:
        raise UserError(f"{dataset.source} has too few images to hold any out.")
    problem, truth = _problem(dataset, split), dataset.labels[dataset.splits[split]]

    scores = {}
    for name in methods or METHODS:
        kept = check_output(
            Path(workdir, f"{name}-{image_size}px-{dataset.fingerprint()[:12]}.json")
        )
        if not kept.exists():
            console.say(f"Fitting {name} to {len(problem.labels):,} images")
            start = time.perf_counter()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # early stopping is meant
                predicted, settings = METHODS[name](problem)
            top1, seconds = float(np.mean(predicted == truth)), time.perf_counter() - start
            write_json(kept, Score(top1, split, len(truth), seconds, settings)._asdict())
        scores[name] = Score(**json.loads(kept.read_bytes()))
    return scores
