"""Running a network over a split, and scoring it. Each image counts once at any batch size."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rootleaf import console
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.scaling import scale
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runtime import devices, hosts

# By default, a TPU rounds the operands of a float32 product to bfloat16, and Ampere to TF32.
FULL_PRECISION = "highest"


def embedding_of(network: Classifier, variables: Variables, inputs: jax.Array) -> jax.Array:
    """Return what the trained model's head sees."""
    with jax.default_matmul_precision(FULL_PRECISION):
        x = scale(inputs, variables["scaling"])
        features: Any = network.apply(variables, x, train=False, method="features")
    return features.embedding.astype(jnp.float32)


def logits_of(network: Classifier, variables: Variables, inputs: jax.Array) -> jax.Array:
    """The trained model, in float32. Evaluation, prediction and export all run this."""
    x = scale(inputs, variables["scaling"])

    def logits(x: jax.Array) -> Any:
        with jax.default_matmul_precision(FULL_PRECISION):
            return network.apply(variables, x, train=False)

    def both_ways(shift: int) -> jax.Array:
        side = x.shape[1]
        places = np.pad(np.arange(side), 1, "reflect")[1 + shift :][:side]
        return (logits(x[:, places][:, :, places]) + logits(x[:, places][:, :, places[::-1]])) / 2

    if network.views == 6:
        return both_ways(0) / 2 + (both_ways(-1) + both_ways(1)) / 4
    return both_ways(0) if network.views == 2 else logits(x)


def batch_size_for(input_shape: tuple[int, ...], count: int, most: int | None = None) -> int:
    """Choose a batch for inference. A CPU is fastest when the activations stay in its cache."""
    values = 3 * 2**16 if devices.on_cpu() else 3 * 2**22
    per_device = min(max(values // math.prod(input_shape), 8), 1024)
    # Powers of two, so that few sizes are ever compiled.
    enough = 2 ** math.ceil(math.log2(math.ceil(count / devices.count())))
    return min(most or per_device * devices.count(), enough * devices.count())


class BatchedFunction:
    """Runs `function(variables, *arrays)` on all devices, padding batches to one size."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._run = devices.data_parallel(
            lambda variables, _, arrays: function(variables, *arrays), sharded_output=True
        )

    def __call__(
        self, variables: Variables, batches: Iterable[tuple[np.ndarray, ...]], batch_size: int
    ) -> Iterator[Any]:
        """Yield each batch's result on the host. The next is read while the devices work."""
        padded = math.ceil(batch_size / devices.count()) * devices.count()

        def divide(array: np.ndarray) -> np.ndarray:
            if len(array) < padded:
                array = np.pad(array, [(0, padded - len(array))] + [(0, 0)] * (array.ndim - 1))
            return array.reshape(devices.count(), -1, *array.shape[1:])

        def collect(count: int, result: Any) -> Any:
            return jax.tree.map(
                lambda array: array.reshape(padded, *array.shape[2:])[:count],
                jax.device_get(result),
            )

        pending: collections.deque[tuple[int, Any]] = collections.deque()
        for batch in batches:
            pending.append((len(batch[0]), self._run(variables, (), tuple(map(divide, batch)))))
            if len(pending) > 1:
                yield collect(*pending.popleft())
        yield from (collect(*item) for item in pending)


def log_probabilities_of(network: Classifier, variables: Variables, inputs: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(logits_of(network, variables, inputs))


class NetworkRunner:
    """Runs a function such as `logits_of`, with any weights, on images that are in memory."""

    def __init__(
        self, function: Callable[..., jax.Array], network: Classifier, batch_size: int | None = None
    ) -> None:
        self._batch_size = batch_size
        self._run = BatchedFunction(functools.partial(function, network))

    def __call__(
        self, variables: Variables, pixels: np.ndarray, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """`variables` are on the devices. `rows` picks among `pixels`."""
        rows = np.arange(len(pixels)) if rows is None else rows
        # One image, a few, or a full batch: three sizes to compile, whatever the counts are.
        count = max(len(rows), len(pixels))
        if len(rows) <= 2:
            count = 1
        elif len(rows) <= 16:
            count = 8
        size = batch_size_for(pixels.shape[1:], count, self._batch_size)
        batches = ((pixels[rows[i : i + size]],) for i in range(0, len(rows), size))
        return np.concatenate(list(self._run(variables, batches, size)))


class Answers(NamedTuple):
    """For each image of a split."""

    labels: np.ndarray  # the five likeliest
    log_probabilities: np.ndarray  # theirs
    groups: np.ndarray  # the likeliest
    losses: np.ndarray


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Scores are fractions. One that has no meaning is None, as top-5 is with five classes."""

    split: str
    count: int
    top1: float
    top5: float | None
    loss: float
    per_class: dict[str, dict[str, float]]  # precision, recall, f1 and count, by class name
    data: str = ""  # the source
    trained_on: int | None = None  # how many of the held-out images have a copy in training
    group_top1: float | None = None  # the likeliest group is the right one
    mistake_distance: float | None = None  # the mean number of edges between wrong and right
    routed_top1: float | None = None  # using only the leaf of the likeliest group
    routed_top5: float | None = None
    leaf_top1: float | None = None  # using the leaf of the right group
    leaf_top5: float | None = None
    top1_before_reestimation: float | None = None  # with BatchNorm's running averages
    answers: Answers | None = dataclasses.field(default=None, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """Return the scores that have a meaning, for eval.json."""
        fields = vars(self).items()
        return {name: value for name, value in fields if name != "answers" and value is not None}

    def for_log(self) -> dict[str, float]:
        scores, logged = self.as_dict(), ("loss", "top1", "top5", "top1_before_reestimation")
        return {f"{self.split}_{name}": scores[name] for name in logged if name in scores}


def per_class_scores(
    classes: list[str], labels: np.ndarray, predicted: np.ndarray
) -> dict[str, dict[str, float]]:
    """As scikit-learn gives them, without the second that it takes to import."""
    true, claimed, right = (
        np.bincount(values, minlength=len(classes)).tolist()
        for values in (labels, predicted, labels[labels == predicted])
    )
    return {
        name: {
            "precision": right[i] / max(claimed[i], 1),
            "recall": right[i] / max(true[i], 1),
            "f1": 2 * right[i] / max(claimed[i] + true[i], 1),
            "count": true[i],
        }
        for i, name in enumerate(classes)
    }


def summarise(dataset: Dataset, split: str, answers: Answers) -> Evaluation:
    best, _, groups, losses = answers
    labels, predicted = dataset.labels[dataset.splits[split]], best[:, 0]
    evaluation = Evaluation(
        split,
        len(losses),
        float(np.mean(predicted == labels)),
        float(np.mean((best == labels[:, None]).any(1))) if len(dataset.classes) > 5 else None,
        float(losses.mean(dtype=np.float64)),
        per_class_scores(dataset.classes, labels, predicted),
        data=dataset.source,
        answers=answers,
    )
    if (taxonomy := dataset.taxonomy) is None:
        return evaluation
    return dataclasses.replace(
        evaluation,
        group_top1=float(np.mean(groups == taxonomy.group_of[labels])),
        mistake_distance=taxonomy.mistake_distance(dataset.classes, labels, predicted),
    )


def group_numbers(dataset: Dataset, outputs: int) -> np.ndarray:
    """Return the group of each of a network's outputs. With no taxonomy, there is one group."""
    return dataset.taxonomy.group_of if dataset.taxonomy else np.zeros(outputs, np.int32)


class Evaluator:
    def __init__(self, network: Classifier, batch_size: int | None = None) -> None:
        def score(given: Any, inputs: jax.Array, labels: jax.Array) -> Any:
            logits = logits_of(network, given["variables"], inputs)
            scores, best = jax.lax.top_k(jax.nn.log_softmax(logits), min(5, network.classes))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            by_group = jnp.zeros_like(logits).at[:, given["group_of"]].add(jax.nn.softmax(logits))
            return best, scores, by_group.argmax(-1), losses

        self._score, self.batch_size = BatchedFunction(score), batch_size
        self._outputs = network.classes

    def __call__(self, variables: Variables, dataset: Dataset, split: str) -> Evaluation:
        rows = hosts.own_shard(dataset.splits[split])
        size = batch_size_for(dataset.input_shape, len(rows), self.batch_size)
        pieces = (rows[start : start + size] for start in range(0, len(rows), size))
        batches = ((dataset.read(piece), dataset.labels[piece]) for piece in pieces)
        given = {"variables": variables, "group_of": group_numbers(dataset, self._outputs)}
        results = []
        with console.progress(f"Scoring {split}", len(rows), "images") as advance:
            for result in self._score(devices.replicate(given), batches, size):
                results.append(result)
                advance(len(result[0]))
        own = Answers(*map(np.concatenate, zip(*results, strict=True)))
        return summarise(dataset, split, hosts.gather_shards(own, len(dataset.splits[split])))
