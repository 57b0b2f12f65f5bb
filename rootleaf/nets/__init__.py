"""The networks, as pure Linen modules, and the table that builds one by name."""

from collections.abc import Mapping
from typing import Any

from rootleaf.errors import UserError, suggestion
from rootleaf.nets.cdbn import Cdbn
from rootleaf.nets.cifar_resnet import CifarResNet
from rootleaf.nets.classifier import Backbone, Classifier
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


def build(model: Mapping[str, Any], classes: int) -> Classifier:
    """Build the backbone `model["name"]` from the other entries, under a head for `classes`."""
    fields: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in model.items()
    }
    name = fields.pop("name")
    if name not in BACKBONES:
        raise UserError(
            f"model.name is {name!r}, but must be one of {', '.join(BACKBONES)}."
            + suggestion(name, BACKBONES)
        )
    foreign = sorted(set(fields) - set(BACKBONES[name].__dataclass_fields__))
    if foreign:
        raise UserError(
            f"The network {name} has no setting {', '.join(foreign)}. "
            "Start from a recipe that uses this network."
        )
    return Classifier(BACKBONES[name](**fields), classes)
