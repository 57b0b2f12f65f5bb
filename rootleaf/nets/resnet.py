"""The ImageNet ResNets of He et al. (2016), in Keras's form and in the later one that timm has."""

from typing import ClassVar

import flax.linen as nn
import jax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import Backbone, Features
from rootleaf.nets.layers import Conv
from rootleaf.nets.pooling import OverlappingPool
from rootleaf.nets.residual import ResidualBlock

STAGE_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class ResNet(Backbone):
    depth: int = 50
    use_bias: bool = False  # Keras: True
    stride_first: bool = False  # a bottleneck strides on its first 1x1, not its 3x3. Keras: True
    norm_epsilon: float = 1e-5  # Keras: 1.001e-5

    smallest_image: ClassVar[int] = 32

    def __post_init__(self) -> None:
        if self.depth not in STAGE_BLOCKS:
            raise UserError(f"model.depth is {self.depth}, but must be one of {[*STAGE_BLOCKS]}.")
        super().__post_init__()

    @nn.nowrap
    def _layers(self, width: int, stride: int) -> tuple[tuple[int, int, int], ...]:
        if self.depth < 50:
            return (width, 3, stride), (width, 3, 1)
        first, second = (stride, 1) if self.stride_first else (1, stride)
        return (width, 1, first), (width, 3, second), (4 * width, 1, 1)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        def conv(features: int, size: int, stride: int, name: str) -> Conv:
            return Conv(features, size, stride, size // 2, self.use_bias, name=name)

        norm = self.norm(self.norm_epsilon, train=train)
        x = conv(64, 7, 2, "stem")(x, norm(name="stem_norm"))
        x = OverlappingPool(padding=1, name="pool")(nn.relu(x), train=train, keys=keys)
        block = self.rematerialised(ResidualBlock)
        for stage, blocks in enumerate(STAGE_BLOCKS[self.depth]):
            for i in range(blocks):
                layers = self._layers(64 * 2**stage, 2 if stage and not i else 1)
                name = f"stage{stage + 1}_block{i + 1}"
                x = block(layers, conv, norm, normalise_shortcut=True, name=name)(x)
        x = self.perturb("feature_map", x)
        return Features(x.mean((1, 2)), x)
