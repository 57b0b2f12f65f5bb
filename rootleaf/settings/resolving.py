"""Settling, once, every field that a recipe leaves open. The result cannot be changed."""

import copy
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from rootleaf.configs import base
from rootleaf.input_pipeline.groups import Grouping
from rootleaf.input_pipeline.sources.choice import absolute_source
from rootleaf.runtime import devices
from rootleaf.settings.data import levels_for
from rootleaf.settings.fields import READING_FIELDS, flatten

_USUAL_MOMENTUM = 0.9


def _from_stored(config: ConfigDict, stored: ConfigDict) -> dict[str, Any]:
    """A continued run remembers what its command leaves open, even if a default has changed."""
    given, theirs = flatten(config), flatten(stored)
    remembered = *READING_FIELDS, "groups", "pretrain.data"
    fields = {name: theirs[name] for name in remembered if not given[name]}
    if config.groups and not config.levels:
        del fields["levels"]  # the new groups decide it
    if config.freeze == "auto":
        fields["freeze"] = stored.freeze
    if config.precision == "auto" and stored.precision == "accelerator":
        fields["precision"] = stored.precision
    if stored.schedule.step_epochs and not config.schedule.step_epochs:
        fields["schedule.step_epochs"] = tuple(stored.schedule.step_epochs)
    return fields


def _take_from_weights(config: ConfigDict, theirs: ConfigDict) -> None:
    """Take the network and scaling that the weights need, and the resizing that is left open."""
    config.model = ConfigDict(theirs.model.to_dict())
    config.image_size = config.image_size or theirs.image_size
    config.preprocess.scaling = theirs.preprocess.scaling
    config.preprocess.value_range = tuple(
        config.preprocess.value_range or theirs.preprocess.value_range
    )
    for name in base.RESIZING:
        config.preprocess[name] = config.preprocess[name] or theirs.preprocess[name]


def resolve(
    recipe: ConfigDict,
    source: str,
    grouping: Grouping | None = None,
    stored: ConfigDict | None = None,
    of_weights: ConfigDict | None = None,
) -> FrozenConfigDict:
    """`stored` is the config of the run being continued, and `of_weights` that of `weights`."""
    config = copy.deepcopy(recipe).unlock()
    if stored:
        config.update_from_flattened_dict(_from_stored(recipe, stored))
    config.data = source
    config.groups = config.groups and absolute_source(config.groups)
    config.pretrain.data = config.pretrain.data and absolute_source(config.pretrain.data)
    config.levels = levels_for(config, grouping)

    if of_weights:
        _take_from_weights(config, of_weights)
    for name, usual in base.RESIZING.items():
        config.preprocess[name] = config.preprocess[name] or usual
    if config.freeze == "auto":
        is_flat = config.hierarchy.kind != "leaves"  # leaves train whole anyway
        config.freeze = "true" if config.weights and is_flat and devices.on_cpu() else "false"
    schedule = config.schedule
    if schedule.step_epochs or not schedule.step_factors or schedule.kind != "steps":
        schedule.step_fractions = ()
    if config.optimizer.momentum is None and config.optimizer.name in ("adam", "sgd", "muon"):
        config.optimizer.momentum = _USUAL_MOMENTUM
    return FrozenConfigDict(config)
