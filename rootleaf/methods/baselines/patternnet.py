"""MATLAB's network of one tanh layer, on pixels from -1 to 1, by L-BFGS with early stopping.

scikit-learn's MLPClassifier copies the data to float64 at each iteration, which on CIFAR-10 takes
several times as long as the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from scipy import optimize

from rootleaf.methods.baselines.problem import Outcome, Problem
from rootleaf.nets.initializers import glorot_uniform

_WIDTHS = (10, 50, 100)
_MOST_ITERATIONS, _PATIENCE = 400, 40


class _Network:
    def __init__(self, inputs: int, width: int, classes: int) -> None:
        first, second = (nn.Dense(size, kernel_init=glorot_uniform) for size in (width, classes))
        module = nn.Sequential([first, jnp.tanh, second])
        self._start, unravel = ravel_pytree(module.init(jax.random.key(0), jnp.zeros((1, inputs))))

        def logits(weights: jax.Array, x: jax.Array) -> Any:
            return module.apply(unravel(weights), x)

        def loss(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(logits(weights, x), y).mean()

        self.predict = jax.jit(lambda weights, x: logits(weights, x).argmax(-1))
        self._objective = jax.jit(jax.value_and_grad(loss))

    def fit(
        self, x: jax.Array, y: np.ndarray, iterations: int, watch: Callable[..., None] | None = None
    ) -> np.ndarray:
        return optimize.minimize(
            lambda weights: tuple(np.asarray(v, float) for v in self._objective(weights, x, y)),
            np.asarray(self._start, float),
            method="L-BFGS-B",
            jac=True,
            callback=watch,
            options={"maxiter": iterations},
        ).x


def _pixels(images: np.ndarray) -> jax.Array:
    return jnp.asarray(images.reshape(len(images), -1), jnp.float32) / 127.5 - 1


def _tuning_scores(network: _Network, problem: Problem) -> list[float]:
    """Return the accuracy after each iteration, until it has stopped rising."""
    x, judged = map(_pixels, np.split(problem.images, [problem.cut]))
    (y, truth), scores = np.split(problem.labels, [problem.cut]), [0.0]

    def watch(weights: np.ndarray) -> None:
        scores.append(float(np.mean(network.predict(weights, judged) == truth)))
        if len(scores) - np.argmax(scores) > _PATIENCE:
            raise StopIteration

    network.fit(x, y, _MOST_ITERATIONS, watch)
    return scores


def patternnet(problem: Problem) -> Outcome:
    inputs, classes = problem.images[0].size, int(problem.labels.max()) + 1
    networks = {width: _Network(inputs, width, classes) for width in _WIDTHS}
    scores = {width: _tuning_scores(network, problem) for width, network in networks.items()}
    width = max(scores, key=lambda width: max(scores[width]))
    iterations = int(np.argmax(scores[width]))
    weights = networks[width].fit(_pixels(problem.images), problem.labels, iterations)
    predicted = networks[width].predict(weights, _pixels(problem.scored))
    return Outcome(np.asarray(predicted), {"width": width, "iterations": iterations})
