"""The small CIFAR-10 network of Aamir et al. (2019). The defaults are its Table 1."""

from typing import ClassVar

import flax.linen as nn
import jax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import Backbone, Features, FirstLayer
from rootleaf.nets.layers import Conv, Dropout, dense_layers, flatten, max_pool


class SimpleCnn(Backbone):
    widths: tuple[int, int, int] = (32, 64, 128)
    dense_widths: tuple[int, ...] = (512,)
    conv_dropout: tuple[float, float, float] = (0.0, 0.0, 0.0)  # after each convolution
    pool_dropout: tuple[float, float, float] = (0.0, 0.2, 0.0)  # after each pool
    dense_dropout: float = 0.5

    smallest_image: ClassVar[int] = 8

    def __post_init__(self) -> None:
        for name in ("widths", "conv_dropout", "pool_dropout"):
            if len(getattr(self, name)) != 3:
                raise UserError(f"model.{name} is {getattr(self, name)}, but needs three values.")
        super().__post_init__()

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        return FirstLayer(("conv1",), self.widths[0]), FirstLayer(("conv2",), self.widths[1])

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        def dropout(x: jax.Array, rate: float, name: str) -> jax.Array:
            return Dropout(rate, name=f"{name}_dropout")(x, train=train, keys=keys)

        stages = zip(self.widths, self.conv_dropout, self.pool_dropout, strict=True)
        for i, (width, conv_rate, pool_rate) in enumerate(stages, 1):
            x = Conv(width, kernel_init=self.kernel_init, name=f"conv{i}")(x)
            # ReLU commutes with dropout and the pool, and has a quarter of the work after them.
            feature_map = nn.relu(max_pool(dropout(x, conv_rate, f"conv{i}")))
            feature_map = self.perturb("feature_map", feature_map) if i == 3 else feature_map
            x = dropout(feature_map, pool_rate, f"pool{i}")
        x = dense_layers(
            flatten(x), self.dense_widths, self.dense_dropout, self.kernel_init, train, keys
        )
        return Features(x, feature_map)
