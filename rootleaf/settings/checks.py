"""What values a config may hold."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

from ml_collections import ConfigDict

from rootleaf.errors import UserError, suggestion
from rootleaf.settings.fields import flatten

LARGEST_IMAGE_SIZE = 2048

CHOICES = {
    "class_weights": ("none", "balanced"),
    "freeze": ("auto", "true", "false"),
    "preprocess.interpolation": ("bilinear", "nearest"),
    "preprocess.fit": ("stretch", "crop"),
    "preprocess.scaling": ("unit", "pixel_mean", "standard", "imagenet"),
    "hierarchy.kind": ("flat", "leaves", "shared"),
    "leaves.warm_start": ("first_leaf", "root"),
    "keep": ("last", "best"),
    "schedule.kind": ("constant", "steps", "cosine", "linear"),
    "precision": ("auto", "accelerator", "float32", "bfloat16"),
    "reestimate_batch_norm": ("auto", "true", "false"),
    "residence": ("auto", "device", "stream"),
}

# Each rule holds for a field's value, or for every value in its list.
_RULES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "a whole number, 1 or more",
        lambda value: isinstance(value, int) and value >= 1,
        "epochs batch_size max_steps log_every_steps split.paper_sizes "
        "model.width model.widths model.dense_widths leaves.epochs pretrain.max_images "
        "pretrain.epochs pretrain.batch_size",
    ),
    (
        "more than 0",
        lambda value: value > 0,
        "optimizer.learning_rate memory_limit_gb leaves.learning_rate leaves.warm_learning_rate "
        "pretrain.learning_rate",
    ),
    ("from 0.5 to 1", lambda value: 0.5 <= value <= 1, "preprocess.crop_fraction"),
    (
        "0 or more",
        lambda value: value >= 0,
        "optimizer.backbone_rate_factor optimizer.l2 optimizer.max_norm schedule.warmup_epochs "
        "schedule.step_epochs schedule.step_factors cache_limit_gb checkpoint_every_seconds "
        "augment.rotation_degrees augment.shear_degrees hierarchy.group_loss "
        "hierarchy.root_outputs hierarchy.leaf_outputs leaves.from_scratch "
        "pretrain.momentum_epoch pretrain.sparsity_gain pretrain.l2 augment.shift_pixels "
        "augment.cutout augment.mixup augment.cutmix optimizer.weight_decay "
        "optimizer.muon.bias_rate_factor optimizer.muon.head_rate_factor optimizer.muon.decay",
    ),
    (
        "at least 0 and less than 1",
        lambda value: 0 <= value < 1,
        "split.validation_fraction augment.shift augment.zoom optimizer.momentum "
        "model.dropout model.conv_dropout model.pool_dropout model.dense_dropout "
        "augment.colour pretrain.momentum pretrain.sparsity label_smoothing "
        "optimizer.muon.momentum ema_decay schedule.step_fractions",
    ),
    (
        f"from 1 to {LARGEST_IMAGE_SIZE}",
        lambda value: 0 < value <= LARGEST_IMAGE_SIZE,
        "image_size",
    ),
    (f"from 0 to {2**32 - 1}", lambda value: 0 <= value < 2**32, "seed"),
    ("1 or 2", lambda value: value in (1, 2), "levels pretrain.layers"),
    ("1, 2 or 6", lambda value: value in (1, 2, 6), "test_views"),
    ("a number", lambda value: True, "preprocess.value_range"),
]


def _check_values(fields: dict[str, Any]) -> None:
    for name, choices in CHOICES.items():
        if fields[name] not in (*choices, None):
            raise UserError(
                f"{name} is {fields[name]!r}, but must be one of {', '.join(choices)}."
                + suggestion(fields[name], choices)
            )
    for wanted, holds, names in _RULES:
        for name in (prefix + name for name in names.split() for prefix in ("", "leaves.")):
            section, value = name.rpartition(".")[0], fields.get(name)
            is_users_own = section.endswith("model") and ":" in fields[f"{section}.name"]
            if value is None or is_users_own:
                continue
            for item in value if isinstance(value, tuple | list) else [value]:
                if not (isinstance(item, int | float) and math.isfinite(item) and holds(item)):
                    each = "each value " if item is not value else ""
                    raise UserError(f"{name} is {value!r}, but {each}must be {wanted}.")


def _check_schedule(schedule: ConfigDict) -> None:
    name = "step_epochs" if schedule.step_epochs else "step_fractions"
    starts, factors = schedule[name], schedule.step_factors
    if schedule.kind != "steps" or not (factors or schedule.step_epochs):
        return
    if len(starts) != len(factors) or any(a >= b for a, b in itertools.pairwise(starts)):
        raise UserError(
            f"schedule.{name} is {starts} and schedule.step_factors is {factors}. "
            "The first must rise, with one factor for each."
        )


def check_config(config: ConfigDict) -> None:
    """Refuse impossible values."""
    fields = flatten(config)
    _check_values(fields)
    _check_schedule(config.schedule)
    for name in "loss", "augment.extra":
        if fields[name] and ":" not in fields[name]:
            raise UserError(
                f"{name} is {fields[name]!r}, but must be MODULE:NAME, such as mine:part."
            )
    limits = config.preprocess.value_range
    if limits and (len(limits) != 2 or limits[0] >= limits[1]):
        raise UserError(f"preprocess.value_range is {limits}, but must be black,white: 0,4095.")
    if len(config.split.paper_sizes) not in (0, 3):
        raise UserError("split.paper_sizes needs three sizes: training, validation and test.")
    for name in ("momentum", "sparsity", "l2"):
        if len(config.pretrain[name]) != 2:
            raise UserError(f"pretrain.{name} is {config.pretrain[name]}, but needs two values.")
    if config.leaves.warm_start == "first_leaf" and not config.leaves.from_scratch:
        raise UserError("leaves.from_scratch is 0, so leaves.warm_start must be root.")
    if config.optimizer.name == "muon":
        for name in "weights", "optimizer.l2", "optimizer.weight_decay":
            if fields[name]:
                raise UserError(f"Muon fixes each kernel's norm, so it takes no {name}.")
    if config.image_size and config.augment.shift_pixels >= config.image_size:
        raise UserError(f"augment.shift_pixels must be less than image_size, {config.image_size}.")
    if not config.weights:
        if config.freeze == "true":
            raise UserError("freeze is true, but there are no weights to freeze. Set `weights`.")
        if config.image_size is None or not config.model.name:
            raise UserError("A recipe needs either `weights`, or both `model` and `image_size`.")


def check_none_ignored(recipe: ConfigDict, resolved: ConfigDict, overridden: Iterable[str]) -> None:
    """Refuse, for a new run, a setting that would have no effect."""
    given, used = flatten(recipe), flatten(resolved)
    for name in sorted({*overridden, "schedule.step_epochs"}):
        kind = recipe.schedule.kind
        if name.startswith("schedule.step_") and given[name] and kind != "steps":
            raise UserError(
                f"{name} is {given[name]}, but a {kind} schedule has no steps. "
                "Set schedule.kind=steps, or leave it out."
            )
        is_from_weights = name.startswith("model.") or name == "preprocess.scaling"
        if is_from_weights and recipe.weights and given[name] != used.get(name):
            raise UserError(f"{name} is {given[name]!r}, but `weights` decides it. Leave it out.")
    if resolved.optimizer.name == "muon" and resolved.optimizer.backbone_rate_factor != 1:
        raise UserError("Muon takes no backbone_rate_factor. It has optimizer.muon's factors.")
