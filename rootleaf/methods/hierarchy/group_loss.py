"""A further loss for putting probability in the wrong group."""

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.training.experiment import loss_for
from rootleaf.training.losses import Loss

_LEAST_PROBABILITY = 1e-30


def loss_with_groups(config: ConfigDict, taxonomy: Taxonomy | None) -> Loss:
    """Return the recipe's loss, plus `hierarchy.group_loss` times the groups' cross-entropy."""
    loss, weight = loss_for(config), config.hierarchy.group_loss
    if not (weight and taxonomy):
        return loss

    def by_group(probabilities: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(probabilities.T, taxonomy.group_of, len(taxonomy.groups)).T

    def with_groups(logits: jax.Array, targets: jax.Array) -> jax.Array:
        log_probabilities = jnp.log(by_group(jax.nn.softmax(logits)) + _LEAST_PROBABILITY)
        return loss(logits, targets) - weight * jnp.sum(by_group(targets) * log_probabilities, -1)

    return with_groups
