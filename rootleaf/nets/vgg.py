"""VGG-16, plain or with the projection shortcuts of Nguyen and Huynh. The defaults are theirs."""

from typing import ClassVar

import flax.linen as nn
import jax

from rootleaf.nets.classifier import Backbone, Features, FirstLayer
from rootleaf.nets.layers import Conv, average_pool_to, dense_layers, flatten, max_pool

GROUP_CONVOLUTIONS = (2, 2, 3, 3, 3)


class Group(nn.Module):
    """maxpool(relu(F(x) + conv1x1(x))), where F has ReLU between its convolutions."""

    width: int
    convolutions: int
    shortcut: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for i in range(1, self.convolutions + 1):
            y = Conv(self.width, name=f"conv{i}")(nn.relu(y) if i > 1 else y)
        if self.shortcut:
            y += Conv(self.width, 1, name="shortcut")(x)
        return nn.relu(max_pool(y))  # they commute, and this order is cheaper


class Vgg16(Backbone):
    shortcuts: bool = True
    width: int = 64
    dense_widths: tuple[int, ...] = (256, 128)
    dropout: float = 0.0
    grid: int = 0  # if set, the last map is averaged to this side, so the dense layers fit any size

    smallest_image: ClassVar[int] = 32

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        return (FirstLayer(("group1", "conv1"), self.width),)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        group = self.rematerialised(Group)
        for i, convolutions in enumerate(GROUP_CONVOLUTIONS):
            width = self.width * 2 ** min(i, 3)
            x = group(width, convolutions, self.shortcuts, name=f"group{i + 1}")(x)
        x = feature_map = self.perturb("feature_map", x)
        x = flatten(average_pool_to(x, self.grid) if self.grid else x)
        x = dense_layers(x, self.dense_widths, self.dropout, self.kernel_init, train, keys)
        return Features(x, feature_map)
