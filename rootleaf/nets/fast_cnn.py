"""The wide, shallow network of Keller Jordan's airbench (2024), after tysam-code's hlb-CIFAR10."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import FROZEN, Backbone, Features
from rootleaf.nets.layers import Conv, max_pool

_PATCH, _PATCH_VALUES = 2, 12
_FAINTEST_VARIANCE = 5e-4


def _uniform(key: jax.Array, shape: Sequence[int], limit: float) -> jax.Array:
    return jax.random.uniform(key, (math.prod(shape),), minval=-limit, maxval=limit).reshape(shape)


def _near_identity(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The first filters pass their channel through, and any further ones are random."""
    identity = np.zeros(shape, np.float32)
    identity[1, 1] = np.eye(shape[2], shape[3])
    noise = _uniform(key, shape, math.prod(shape[:-1]) ** -0.5)
    return jnp.where(np.arange(shape[3]) < shape[2], identity, noise)


class FastCnn(Backbone):
    widths: tuple[int, ...] = (64, 256, 256)

    smallest_image: ClassVar[int] = 9
    norm_momentum: ClassVar[float] = 0.6  # the whole run is some 200 steps

    def __post_init__(self) -> None:
        if len(self.widths) != 3:
            raise UserError(f"model.widths is {self.widths}, but needs three values.")
        super().__post_init__()

    @property
    def kernel_init(self) -> Callable[..., jax.Array]:
        return lambda key, shape, dtype: _uniform(key, shape, math.sqrt(3) / shape[0])

    @nn.nowrap
    def fitted_params(self, some_images: Callable[[], np.ndarray]) -> dict[str, Any]:
        """The stem whitens 2x2 patches. Each filter comes with its negative, for GELU's sake."""
        windows = np.lib.stride_tricks.sliding_window_view(some_images(), (_PATCH,) * 2, (1, 2))
        patches = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, _PATCH_VALUES).astype(float)
        variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
        axes *= np.sign(axes[np.abs(axes).argmax(0), np.arange(_PATCH_VALUES)])  # on any machine
        filters = axes / np.sqrt(variances + _FAINTEST_VARIANCE)
        kernel = np.hstack([filters, -filters]).reshape(_PATCH, _PATCH, 3, -1)
        return {FROZEN: {"kernel": kernel.astype(np.float32)}}

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        def conv(x: jax.Array, width: int, name: str) -> jax.Array:
            return Conv(width, use_bias=False, kernel_init=_near_identity, name=name)(x)

        def activate(x: jax.Array, name: str) -> jax.Array:
            return nn.gelu(self.norm(1e-12, train=train)(use_scale=False, name=name)(x))

        x = Conv(2 * _PATCH_VALUES, _PATCH, padding=0, use_bias=False, name=FROZEN)(x)
        bias = self.param("stem_bias", nn.initializers.zeros, x.shape[-1:])
        x = nn.gelu(lax.stop_gradient(x) + bias.astype(x.dtype))
        for i, width in enumerate(self.widths, 1):
            x = activate(max_pool(conv(x, width, f"block{i}_conv1")), f"block{i}_norm1")
            x = activate(conv(x, width, f"block{i}_conv2"), f"block{i}_norm2")
        x = self.perturb("feature_map", x)
        return Features(x.max((1, 2)), x)
