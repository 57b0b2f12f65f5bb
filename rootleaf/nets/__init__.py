"""The networks, as pure Linen modules, and the table that builds one by name."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from flax.core import FrozenDict

from rootleaf.errors import UserError, suggestion
from rootleaf.nets.cdbn import Cdbn
from rootleaf.nets.cifar_resnet import CifarResNet
from rootleaf.nets.classifier import Backbone, Classifier
from rootleaf.nets.custom import CustomBackbone
from rootleaf.nets.fast_cnn import FastCnn
from rootleaf.nets.katole import KatoleLeaf, KatoleRoot
from rootleaf.nets.resnet import ResNet
from rootleaf.nets.simple_cnn import SimpleCnn
from rootleaf.nets.vgg import Vgg16

BACKBONES: dict[str, type[Backbone]] = {
    "simple_cnn": SimpleCnn,
    "cifar_resnet": CifarResNet,
    "fast_cnn": FastCnn,
    "resnet": ResNet,
    "vgg16": Vgg16,
    "katole_root": KatoleRoot,
    "katole_leaf": KatoleLeaf,
    "cdbn": Cdbn,
}


def _hashable(value: Any) -> Any:
    """A recipe's tuples come back from run.json as lists."""
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if hasattr(value, "items"):
        return FrozenDict({key: _hashable(inner) for key, inner in value.items()})
    return value


def _check_types(module: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        usual = module.__dataclass_fields__[name].default
        kinds = (int, float) if isinstance(usual, float) else type(usual)
        if usual is not None and not isinstance(value, kinds):
            raise UserError(f"model.{name} is {value!r}, but must be like its default, {usual!r}.")


def build(model: Mapping[str, Any], classes: int, custom: Any = None) -> Classifier:
    """Build the backbone `model["name"]` from the other entries, under a head for `classes`.

    `custom` is the user's own module class, if that is what the name stands for.
    """
    fields = {key: _hashable(value) for key, value in model.items()}
    name = fields.pop("name")
    module = custom or BACKBONES.get(name)
    if module is None:
        raise UserError(
            f"model.name is {name!r}, but must be one of {', '.join(BACKBONES)}, or your own "
            f"as MODULE:NAME.{suggestion(name, BACKBONES)}"
        )
    if not (isinstance(module, type) and issubclass(module, nn.Module)):
        raise UserError(f"model.name is {name!r}, which is not a subclass of flax.linen.Module.")
    known = set(module.__dataclass_fields__) - {"name", "parent"}
    if foreign := sorted(fields.keys() - known):
        raise UserError(
            f"The network {name} has no setting {', '.join(foreign)}."
            + (suggestion(foreign[0], known) or " Start from a recipe that uses this network.")
        )
    if not custom:
        _check_types(module, fields)
    try:
        backbone = module(**fields)
    except TypeError as error:
        raise UserError(f"Cannot build {name}: {error}. Set its fields in `model`.") from error
    if not isinstance(backbone, Backbone):
        backbone = CustomBackbone(network=backbone)
    return Classifier(backbone, classes)
