"""Importing ImageNet weights in the layout that timm and torchvision use."""

import functools
import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # also teaches NumPy bfloat16
import numpy as np
import safetensors.numpy
from flax import traverse_util

from rootleaf import nets
from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.scaling import IMAGENET, Scaling, channel_scaling
from rootleaf.nets.classifier import Variables
from rootleaf.nets.resnet import STAGE_BLOCKS
from rootleaf.nets.vgg import GROUP_CONVOLUTIONS
from rootleaf.settings.networks import shapes_of

_VGG16 = {
    "name": "vgg16",
    "shortcuts": False,
    "width": 64,
    "dense_widths": (4096, 4096),
    "grid": 7,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    **{f"resnet{depth}": {"name": "resnet", "depth": depth} for depth in STAGE_BLOCKS},
    "vgg16": _VGG16,
}
_SUPPORTED = f"The architectures that can be imported are {', '.join(ARCHITECTURES)}."

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_RESNET_NAMES = (
    (r"^stem$", "conv1"),
    (r"^stem_norm$", "bn1"),
    (r"^head$", "fc"),
    (r"stage(\d)_block(\d+)", lambda match: f"layer{match[1]}.{int(match[2]) - 1}"),
    (r"shortcut_norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
    (r"norm(\d)", r"bn\1"),
)
_TORCHVISION_VGG = {
    "classifier.0": "pre_logits.fc1",
    "classifier.3": "pre_logits.fc2",
    "classifier.6": "head.fc",
}


def _their_name(network: str, path: tuple[str, ...]) -> str:
    """Translate one of our paths, such as (params, backbone, stem, kernel)."""
    layer = ".".join(part for part in path[1:-1] if part != "backbone")
    if network == "resnet":
        for pattern, replacement in _RESNET_NAMES:
            layer = re.sub(pattern, replacement, layer)  # type: ignore[call-overload]
    elif match := re.fullmatch(r"group(\d)\.conv(\d)", layer):
        # Their numbers count every convolution, ReLU and pool.
        starts = [0, *itertools.accumulate(2 * n + 1 for n in GROUP_CONVOLUTIONS)]
        layer = f"features.{starts[int(match[1]) - 1] + 2 * (int(match[2]) - 1)}"
    else:
        layer = layer.replace("dense", "pre_logits.fc").replace("head", "head.fc")
    return f"{layer}.{_LEAVES[path[-1]]}"


def _our_layout(name: str, value: np.ndarray, ndim: int) -> np.ndarray:
    if name == "pre_logits.fc1.weight":  # its inputs are flattened channel first
        value = value.reshape(len(value), -1, 7, 7)
    if value.ndim == 4:
        value = value.transpose(2, 3, 1, 0)
    elif value.ndim == 2:
        value = value.T
    value = value.reshape(-1, value.shape[-1]) if ndim == 2 else value
    return np.ascontiguousarray(value, jnp.float32)


def _download(name: str, file: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise UserError(
            f"weights is {name!r}. There is no such file or run folder here, and Hugging Face "
            f"did not give its {file} ({type(error).__name__}). Check the name, or download "
            "model.safetensors another way and pass its path as --config.weights."
        ) from error


def _from_repository(name: str, fetch: Callable[[str], Path]) -> tuple[Path, Scaling]:
    card = json.loads(fetch("config.json").read_bytes())
    # Variants such as resnetblur50 have the same tensors, but compute something else.
    if card.get("architecture") not in ARCHITECTURES:
        raise UserError(f"{name} is not one of timm's ResNets or its VGG-16. {_SUPPORTED}")
    settings = card["pretrained_cfg"]
    return fetch("model.safetensors"), channel_scaling(settings["mean"], settings["std"])


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, AttributeError) as error:  # the last for FP8
        raise UserError(
            f"Cannot read the weights {path}: {error}. They must be a whole safetensors file; "
            "PyTorch's own files can run code, so they are not read."
        ) from error
    renamed = {}
    for key, value in tensors.items():
        layer, _, leaf = key.rpartition(".")
        if leaf != "num_batches_tracked":
            renamed[f"{_TORCHVISION_VGG.get(layer, layer)}.{leaf}"] = value
    return renamed


def _architecture(names: set[str]) -> dict[str, Any]:
    if "features.0.weight" in names:
        return _VGG16
    # The stem, the head, and every convolution off the shortcuts.
    depth = 2 + sum(bool(re.fullmatch(r"layer\d\.\d+\.conv\d\.weight", name)) for name in names)
    return ARCHITECTURES.get(f"resnet{depth}", {})


def import_weights(source: str) -> tuple[dict[str, Any], Variables]:
    """Return the `model` settings and the variables of a safetensors file or a hub name."""
    path = Path(source).expanduser()
    # A mistyped path in a folder that exists is not sent to the hub.
    is_local = path.exists() or (path.parent.is_dir() and not source.startswith("timm/"))
    if re.fullmatch(r"\w[\w.\-]*/\w[\w.\-]*(?<!\.safetensors)", source) and not is_local:
        path, scaling = _from_repository(source, functools.partial(_download, source))
    elif (path / "config.json").is_file():
        path, scaling = _from_repository(source, path.joinpath)
    elif path.is_file():
        scaling = IMAGENET
    else:
        raise UserError(
            f"weights is {source!r}, but there are none there. It takes a safetensors file, a run "
            "folder, or a name on Hugging Face such as timm/resnet18.a1_in1k."
        )

    tensors = _read(path)
    model = _architecture(set(tensors))
    if not model:
        raise UserError(f"{source} holds a network that is not known. {_SUPPORTED}")
    head = _their_name(model["name"], ("params", "head", "bias"))
    network = nets.build(model, len(tensors.get(head, "??")))
    variables, wrong = {}, []
    for ours, like in traverse_util.flatten_dict(shapes_of(network, (224, 224, 3))).items():
        name = _their_name(model["name"], ours)
        if name in tensors:
            variables[ours] = _our_layout(name, tensors.pop(name), like.ndim)
        elif ours[1] == "head":
            continue  # a bare backbone will do
        if ours not in variables or variables[ours].shape != like.shape:
            wrong.append(name)
    if wrong or tensors:
        raise UserError(
            f"{source} does not fit: it differs in {some([*wrong, *tensors], 3)}. {_SUPPORTED}"
        )
    return model, {"batch_stats": {}, "scaling": scaling} | traverse_util.unflatten_dict(variables)
