"""The device's half of preprocessing: from pixels to what the network was trained on."""

import math
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN

_READ_BYTES = 16_000_000
_CHANNEL_IMAGES = 10_000  # enough for three means and deviations
_FITTING_VALUES = 3_000_000  # a thousand CIFAR images


class Scaling(TypedDict):
    """In the input's own units, and broadcast against one input."""

    mean: np.ndarray
    std: np.ndarray


def scale(inputs: jax.Array, scaling: Scaling) -> jax.Array:
    return (inputs.astype(jnp.float32) - scaling["mean"]) / scaling["std"]


def some_scaled(dataset: Dataset, scaling: Scaling) -> np.ndarray:
    """Return enough training images to fit a network's first weights to."""
    rows = dataset.splits[TRAIN][: max(_FITTING_VALUES // math.prod(dataset.input_shape), 1)]
    return np.asarray(scale(jnp.asarray(dataset.read(rows)), scaling))


def channel_scaling(mean: tuple[float, ...], std: tuple[float, ...]) -> Scaling:
    """`mean` and `std` are for pixels from 0 to 1."""
    return {"mean": np.array(mean, np.float32) * 255, "std": np.array(std, np.float32) * 255}


UNIT = channel_scaling((0, 0, 0), (1, 1, 1))
IMAGENET = channel_scaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def _training_mean(dataset: Dataset, squared: bool = False) -> np.ndarray:
    rows = dataset.splits[TRAIN]
    pieces = -(-len(rows) * dataset.read(rows[:1]).nbytes // _READ_BYTES)
    blocks = map(dataset.read, np.array_split(rows, min(pieces, len(rows))))
    sums = ((np.square(b, dtype=float) if squared else b).sum(0, dtype=float) for b in blocks)
    return np.asarray(sum(sums)) / len(rows)


def fit_scaling(kind: str, dataset: Dataset) -> Scaling:
    """Return the scaling named `kind`. Statistics come from the training split alone."""
    if kind == "pixel_mean":
        return {"mean": _training_mean(dataset).astype(np.float32), "std": UNIT["std"]}
    if kind == "standard":
        sample = dataset.subset(dataset.splits[TRAIN][:_CHANNEL_IMAGES])
        mean, square = (_training_mean(sample, squared).mean((0, 1)) for squared in (False, True))
        std = np.sqrt(np.maximum(square - mean**2, 1))
        return {"mean": mean.astype(np.float32), "std": std.astype(np.float32)}
    return {"unit": UNIT, "imagenet": IMAGENET}[kind]


def fit_embedding_scaling(dataset: Dataset) -> Scaling:
    """Centre the features and give them unit mean variance, so one rate suits any backbone."""
    mean = _training_mean(dataset)
    variance = np.mean(_training_mean(dataset, squared=True) - mean**2)
    std = np.sqrt(variance) if variance > 0 else 1
    return {"mean": mean.astype(np.float32), "std": np.array([std], np.float32)}
