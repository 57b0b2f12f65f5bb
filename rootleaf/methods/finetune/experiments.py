"""Experiments that start from a pretrained backbone, which is either frozen or tuned."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rootleaf.errors import UserError
from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.scaling import fit_embedding_scaling
from rootleaf.methods.finetune import frozen
from rootleaf.nets.classifier import Classifier, Precomputed, Variables
from rootleaf.runs.model_folder import ModelFolder
from rootleaf.training.experiment import Experiment, make_experiment, make_learner, overlaid
from rootleaf.training.losses import Loss


def _blank_heads(experiment: Experiment) -> Variables:
    shapes = experiment.learner.variable_shapes["params"]
    heads = {name: layer for name, layer in shapes.items() if name != "backbone"}
    return {"params": jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), heads)}


def _nearest_mean_start(
    network: Classifier, backbone: Variables, experiment: Experiment
) -> Variables:
    some = frozen.some_of_each_class(experiment.dataset)
    head = frozen.nearest_mean_head(frozen.embed(network, backbone, some, experiment.config))
    variables = _blank_heads(experiment)
    for name, value in head.items():
        variables["params"]["head"][name][..., : value.shape[-1]] = value
    return overlaid(variables, backbone)


def finetune_experiment(
    config: ConfigDict,
    folder: ModelFolder,
    network: Classifier,
    dataset: Dataset,
    backbone: Variables,
    loss: Loss | None = None,
) -> Experiment:
    if config.freeze == "false":
        # Statistics from a few of the user's photos cost more accuracy than tuning gains.
        learner = make_learner(config, network.with_backbone(fixed_statistics=True), dataset, loss)
        return dataclasses.replace(
            make_experiment(config, folder, learner, dataset, backbone["scaling"]),
            initial_variables=functools.partial(_nearest_mean_start, network, backbone),
        )

    if names := [name for name in ("mixup", "cutmix", "cutout", "extra") if config.augment[name]]:
        raise UserError(
            f"augment.{names[0]} is set, but a frozen backbone sees each image once, as it is. "
            "Set freeze=false."
        )
    embedded = frozen.embed(network, backbone, dataset, config)
    heads = make_learner(config, network.clone(backbone=Precomputed(), crop=0), embedded, loss)
    learner = dataclasses.replace(heads, augmentation=Augmentation(), dtype=jnp.dtype(jnp.float32))
    return dataclasses.replace(
        make_experiment(config, folder, learner, embedded, fit_embedding_scaling(embedded)),
        initial_variables=_blank_heads,
        to_model=functools.partial(frozen.attach_heads, backbone),
    )
