"""Trying a learner's parts on shapes alone, so that a wrong one is named before training starts."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from rootleaf.errors import UserError, naming_part
from rootleaf.training.losses import Loss
from rootleaf.training.step import SupervisedLearner


def _expect(found: Any, wanted: Any) -> None:
    shapes = jax.tree.map(jnp.shape, (found, wanted))
    if shapes[0] != shapes[1]:
        raise ValueError(f"it gave the shape {shapes[0]}, and not {shapes[1]}")


def check_loss(loss: Loss) -> None:
    logits = jax.ShapeDtypeStruct((4, 10), jnp.float32)
    with naming_part("loss", "(logits, targets) -> one loss for each image, not their mean"):
        _expect(jax.eval_shape(loss, logits, logits), jnp.zeros(4))


def check_learner(learner: SupervisedLearner) -> None:
    if others := sorted(learner.variable_shapes.keys() - {"params", "batch_stats"}):
        raise UserError(
            f"The network keeps {others[0]}, but only params and batch_stats are saved."
        )

    if extra := learner.mixing.extra:
        size, side = learner.layout.batch_size, learner.network.crop
        images = jax.ShapeDtypeStruct((size, side, side, 3), jnp.float32)
        batch = images, jax.ShapeDtypeStruct((size, learner.network.classes), jnp.float32)
        with naming_part("augment.extra", "(key, images, targets) -> (images, targets)"):
            _expect(tuple(jax.eval_shape(extra, jax.random.key(0), *batch)), batch)


def check_optimizer(learner: SupervisedLearner) -> None:
    params = learner.variable_shapes["params"]

    def update(params: Any) -> Any:
        optimizer = learner.optimizer(optax.constant_schedule(0.0))
        return optimizer.update(params, optimizer.init(params), params)[0]

    form = "(schedule) -> an optax.GradientTransformation that needs only gradients and parameters"
    with naming_part("optimizer.name", form):
        _expect(jax.eval_shape(update, params), params)
