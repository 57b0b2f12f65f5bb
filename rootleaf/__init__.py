"""Image classifiers in JAX and Flax, from a paper's recipe or a folder of photos."""

import importlib
from typing import TYPE_CHECKING, Any

from rootleaf.errors import UserError

if TYPE_CHECKING:
    from rootleaf.api.evaluation import evaluate
    from rootleaf.api.training import train
    from rootleaf.inference.export import export
    from rootleaf.inference.model import Model, load
    from rootleaf.input_pipeline.decoding import read_image

__all__ = ["Model", "UserError", "evaluate", "export", "load", "read_image", "train"]

# Imported on first use: `rootleaf --help` and `rootleaf inspect` do not wait for JAX.
_HOMES = {
    "train": "api.training",
    "evaluate": "api.evaluation",
    "export": "inference.export",
    "load": "inference.model",
    "Model": "inference.model",
    "read_image": "input_pipeline.decoding",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rootleaf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rootleaf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
