"""What a run with `weights` starts from, and the settings that those weights decide."""

from pathlib import Path

import jax
from ml_collections import ConfigDict

from rootleaf import nets
from rootleaf.configs import base
from rootleaf.errors import UserError
from rootleaf.methods.finetune.pretrained import import_weights
from rootleaf.nets.classifier import Variables, without_heads
from rootleaf.runs.run_folder import Record, RunFolder
from rootleaf.runtime import devices
from rootleaf.settings.networks import shapes_of


def _adopt(config: ConfigDict, theirs: ConfigDict) -> None:
    """Take the network and scaling that the weights need, and whatever `config` leaves open."""
    with config.unlocked():
        config.model = ConfigDict(theirs.model)
    config.image_size = config.image_size or theirs.image_size
    for name, default in base.get_config().preprocess.items():
        if name == "scaling" or config.preprocess[name] == default:
            value = theirs.preprocess[name]
            config.preprocess[name] = tuple(value) if isinstance(value, list) else value


def parent_run(config: ConfigDict) -> RunFolder | None:
    """Return the user's own run that `weights` names, if it names one."""
    is_run = config.weights and Path(config.weights, "run.json").expanduser().exists()
    return RunFolder(config.weights) if is_run else None


def _from_run(config: ConfigDict, folder: RunFolder) -> Variables:
    theirs = folder.read().config
    _adopt(config, theirs)
    backbone = without_heads(folder.checkpoints.restore_model())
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
        cheap = devices.on_cpu() and config.hierarchy.kind != "leaves"  # leaves train whole anyway
        config.freeze = earlier.config.freeze if earlier else str(cheap).lower()
    if earlier and (earlier.config.weights != config.weights or folder.checkpoints.latest_step()):
        # A continued run needs nothing outside its folder, and keeps its choices on any device.
        _adopt(config, earlier.config)
        folder.check_config(earlier, config)
        return without_heads(folder.checkpoints.restore_model())
    if parent := parent_run(config):
        return _from_run(config, parent)

    model, variables = import_weights(config.weights)
    theirs = base.get_config()
    theirs.model, theirs.image_size = ConfigDict(model), base.PRETRAINED_IMAGE_SIZE
    theirs.preprocess.scaling = "imagenet"
    _adopt(config, theirs)
    return without_heads(variables)
