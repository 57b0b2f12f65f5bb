"""What a run with `weights` starts from: a user's own run, or ImageNet weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from rootleaf.configs import base
from rootleaf.errors import UserError
from rootleaf.methods.finetune.pretrained import import_weights
from rootleaf.nets.classifier import Variables, without_heads
from rootleaf.runs.run_folder import Record, RunFolder, find_run
from rootleaf.settings.networks import build, shapes_of


class Weights(NamedTuple):
    config: ConfigDict  # says what network they are for, and how its images were prepared
    backbone: Callable[[], Variables]  # with its scaling, and without a head


def _backbone_of(run: RunFolder, image_size: int | None) -> Variables:
    theirs, backbone = run.read().config, without_heads(run.checkpoints.restore_model())
    if image_size and image_size != theirs.image_size:
        needed = shapes_of(build(theirs.model, 2, [run.path]), (image_size, image_size, 3))
        shapes = [
            jax.tree.map(lambda value: value.shape, variables["params"]["backbone"])
            for variables in (needed, backbone)
        ]
        if shapes[0] != shapes[1] or theirs.preprocess.scaling == "pixel_mean":
            raise UserError(
                f"image_size is {image_size}, but the model in {run.path} works only "
                f"at {theirs.image_size}. Leave image_size out, or set it to that."
            )
    return backbone


def find_weights(recipe: ConfigDict, folder: RunFolder, earlier: Record | None) -> Weights | None:
    if not recipe.weights:
        return None
    if earlier and (earlier.config.weights != recipe.weights or folder.checkpoints.latest_step()):
        # A continued run needs nothing outside its folder. Other weights are refused later.
        return Weights(earlier.config, lambda: _backbone_of(folder, None))
    if parent := find_run(recipe.weights):
        return Weights(parent.read().config, lambda: _backbone_of(parent, recipe.image_size))

    model, variables = import_weights(recipe.weights)
    theirs = base.get_config()
    theirs.model, theirs.image_size = ConfigDict(model), base.PRETRAINED_IMAGE_SIZE
    theirs.preprocess.scaling = "imagenet"
    return Weights(theirs, lambda: without_heads(variables))
