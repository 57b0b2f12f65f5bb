"""A user's own Linen network as a backbone."""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax

from rootleaf.errors import UserError, naming_part
from rootleaf.nets.classifier import Backbone, Features


class CustomBackbone(Backbone):
    """`network(x, train=...)` returns a feature map [N, H, W, C], or an embedding [N, D]."""

    network: Any = None

    stock_layers: ClassVar[bool] = True

    @nn.nowrap
    def _like_ours(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        """Give a stock BatchNorm the settings that ours take from the backbone."""
        layer = context.module
        if isinstance(layer, nn.BatchNorm) and context.method_name == "__call__":
            # The layer is frozen, but is a copy that Linen made for this one call.
            object.__setattr__(layer, "axis_name", self.axis_name)
            if self.fixed_statistics:
                object.__setattr__(layer, "use_running_average", None)
                args, kwargs = args[:1], kwargs | {"use_running_average": True}
        return call(*args, **kwargs)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        x = self.perturb("image", x)
        with (
            naming_part("The network", "a Linen module with __call__(self, x, *, train)"),
            nn.intercept_methods(self._like_ours),
        ):
            y = self.network(x, train=train)
        if getattr(y, "ndim", 0) not in (2, 4) or y.shape[0] != x.shape[0]:
            found = f"the shape {y.shape}" if hasattr(y, "shape") else f"a {type(y).__name__}"
            raise UserError(
                f"{type(self.network).__name__} returns {found} for images of shape {x.shape}. "
                "It must return one array: a feature map [N, H, W, C], or an embedding [N, D]."
            )
        if y.ndim == 2:
            return Features(y, None)
        y = self.perturb("feature_map", y)
        return Features(y.mean((1, 2)), y)
