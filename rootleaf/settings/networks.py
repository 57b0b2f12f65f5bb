"""The networks that a config describes, once the classes and groups are known."""

import functools
import math

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rootleaf import nets
from rootleaf.errors import UserError
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.nets.classifier import Classifier, Variables


def shapes_of(network: Classifier, input_shape: tuple[int, ...]) -> Variables:
    example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    return jax.eval_shape(functools.partial(network.init, train=False), jax.random.key(0), example)


def parameter_count(network: Classifier, image_size: int) -> int:
    params = shapes_of(network, (image_size, image_size, 3))["params"]
    return sum(math.prod(value.shape) for value in jax.tree.leaves(params))


def leaf_model(config: ConfigDict) -> ConfigDict:
    return config.leaves.model if config.leaves.model.name else config.model


def _outputs(config: ConfigDict, field: str, needed: int) -> int:
    if 0 < config.hierarchy[field] < needed:
        raise UserError(
            f"hierarchy.{field} is {config.hierarchy[field]}, but {needed} are needed. "
            "Set it to 0, which fits the head to the data."
        )
    return config.hierarchy[field] or needed


def _built(config: ConfigDict, model: ConfigDict, outputs: int) -> Classifier:
    return nets.build(model, outputs).clone(crop=config.image_size, views=config.test_views)


def main_network(config: ConfigDict, classes: int, taxonomy: Taxonomy | None) -> Classifier:
    """Return the run's only network, or its root."""
    kind = config.hierarchy.kind
    if taxonomy and kind == "leaves":
        classes = _outputs(config, "root_outputs", len(taxonomy.groups))
    group_of = tuple(taxonomy.group_of.tolist()) if taxonomy and kind == "shared" else ()
    return _built(config, config.model, classes).clone(group_of=group_of)


def leaf_network(config: ConfigDict, taxonomy: Taxonomy) -> Classifier:
    """Return the network of every leaf. With one width of head, they share compiled programs."""
    outputs = _outputs(config, "leaf_outputs", max(map(len, taxonomy.members)))
    return _built(config, leaf_model(config), outputs)


def check_networks(config: ConfigDict) -> None:
    models = [config.model, *[leaf_model(config)] * (config.hierarchy.kind == "leaves")]
    for model in models:
        smallest = nets.build(model, 2).backbone.smallest_image
        if config.image_size < smallest:
            raise UserError(
                f"image_size is {config.image_size}, but {model.name} needs {smallest} or more."
            )
