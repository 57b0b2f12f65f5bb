"""What a run with `weights` starts from, and the settings that those weights decide."""

from pathlib import Path

import jax
from ml_collections import ConfigDict

from rootleaf import nets
from rootleaf.configs.base import PRETRAINED_IMAGE_SIZE
from rootleaf.errors import UserError
from rootleaf.inference.pretrained import import_weights
from rootleaf.nets.classifier import Variables
from rootleaf.training import devices
from rootleaf.training.run_folder import Record, RunFolder
from rootleaf.training.task import shapes_of


def _without_head(variables: Variables) -> Variables:
    return variables | {"params": {"backbone": variables["params"]["backbone"]}}


def _adopt(config: ConfigDict, model: ConfigDict, scaling: str, image_size: int) -> None:
    with config.unlocked():
        config.model = ConfigDict(model)
    config.preprocess.scaling = scaling
    config.image_size = config.image_size or image_size


def _from_run(config: ConfigDict, folder: RunFolder) -> Variables:
    theirs = folder.read().config
    _adopt(config, theirs.model, theirs.preprocess.scaling, theirs.image_size)
    backbone = _without_head(folder.checkpoints.restore_model())
    if config.image_size != theirs.image_size:
        needed = shapes_of(nets.build(config.model, 2), (config.image_size, config.image_size, 3))
        shapes = [
            jax.tree.map(lambda value: value.shape, variables["params"]["backbone"])
            for variables in (needed, backbone)
        ]
        if shapes[0] != shapes[1] or theirs.preprocess.scaling == "pixel_mean":
            raise UserError(
                f"image_size is {config.image_size}, but the model in {folder.path} works only "
                f"at {theirs.image_size}. Leave image_size out, or set it to that."
            )
    return backbone


def resolve_start(
    config: ConfigDict, folder: RunFolder, earlier: Record | None
) -> Variables | None:
    """Settle the fields of `config` that `weights` leaves open, and return the backbone."""
    if not config.weights:
        config.freeze = "false"
        return None
    if config.freeze == "auto":
        config.freeze = earlier.config.freeze if earlier else str(devices.on_cpu()).lower()
    if earlier and (earlier.config.weights != config.weights or folder.checkpoints.latest_step()):
        # A continued run needs nothing outside its folder, and keeps its choices on any device.
        theirs = earlier.config
        _adopt(config, theirs.model, theirs.preprocess.scaling, theirs.image_size)
        folder.check_config(earlier, config)
        return _without_head(folder.checkpoints.restore_model())
    if Path(config.weights).expanduser().is_dir():
        return _from_run(config, RunFolder(config.weights))

    model, variables = import_weights(config.weights)
    _adopt(config, ConfigDict(model), "imagenet", PRETRAINED_IMAGE_SIZE)
    return _without_head(variables)
