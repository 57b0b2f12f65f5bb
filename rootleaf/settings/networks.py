"""The networks that a config describes, once the classes and groups are known."""

import math
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rootleaf import nets
from rootleaf.errors import UserError
from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.settings import parts


def shapes_of(network: Classifier, input_shape: tuple[int, ...]) -> Variables:
    example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    return jax.eval_shape(network.initial_variables, jax.random.key(0), example)


def parameter_count(network: Classifier, image_size: int) -> int:
    params = shapes_of(network, (image_size, image_size, 3))["params"]
    return sum(math.prod(value.shape) for value in jax.tree.leaves(params))


def leaf_model(config: ConfigDict) -> ConfigDict:
    return config.leaves.model if config.leaves.model.name else config.model


def build(model: ConfigDict, classes: int, run_folders: Sequence[Path] = ()) -> Classifier:
    """A user's own network is imported, but never from inside `run_folders`."""
    is_custom = parts.is_custom(model.name)
    custom = parts.find("model.name", model.name, run_folders) if is_custom else None
    return nets.build(model, classes, custom)


def _outputs(config: ConfigDict, field: str, needed: int) -> int:
    if 0 < config.hierarchy[field] < needed:
        raise UserError(
            f"hierarchy.{field} is {config.hierarchy[field]}, but {needed} are needed. "
            "Set it to 0, which fits the head to the data."
        )
    return config.hierarchy[field] or needed


def main_network(
    config: ConfigDict, classes: int, taxonomy: Taxonomy | None, run_folders: Sequence[Path] = ()
) -> Classifier:
    """Return the run's only network, or its root."""
    kind = config.hierarchy.kind
    if taxonomy and kind == "leaves":
        classes = _outputs(config, "root_outputs", len(taxonomy.groups))
    group_of = tuple(taxonomy.group_of.tolist()) if taxonomy and kind == "shared" else ()
    network = build(config.model, classes, run_folders)
    return network.clone(crop=config.image_size, views=config.test_views, group_of=group_of)


def leaf_network(
    config: ConfigDict, taxonomy: Taxonomy, run_folders: Sequence[Path] = ()
) -> Classifier:
    """Return the network of every leaf. With one width of head, they share compiled programs."""
    outputs = _outputs(config, "leaf_outputs", max(map(len, taxonomy.members)))
    network = build(leaf_model(config), outputs, run_folders)
    return network.clone(crop=config.image_size, views=config.test_views)


def check_networks(config: ConfigDict) -> None:
    models = [config.model]
    if config.hierarchy.kind == "leaves":
        models.append(leaf_model(config))
    for model in models:
        smallest = build(model, 2).backbone.smallest_image
        if config.image_size < smallest:
            raise UserError(
                f"image_size is {config.image_size}, but {model.name} needs {smallest} or more."
            )
