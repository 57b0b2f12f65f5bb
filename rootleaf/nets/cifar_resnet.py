"""Nie's CIFAR-10 ResNets of depth 6n + 2. What the paper omits follows Keras's CIFAR example."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import Backbone, Features, FirstLayer
from rootleaf.nets.initializers import he_normal
from rootleaf.nets.layers import Conv, Dropout
from rootleaf.nets.residual import ResidualBlock

_KERAS_EPSILON = 1e-3


def _no_norm(name: str) -> None:
    return None


class CifarResNet(Backbone):
    depth: int = 20
    width: int = 16
    batch_norm: bool = True
    dropout: float = 0.3

    def __post_init__(self) -> None:
        if self.depth < 8 or self.depth % 6 != 2:
            raise UserError(f"model.depth is {self.depth}, but must be 6n + 2: 8, 14, 20, ...")
        super().__post_init__()

    @property
    def kernel_init(self) -> Callable[..., jax.Array]:
        return he_normal

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        return (FirstLayer(("stem",), self.width),)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        conv = functools.partial(Conv, kernel_init=self.kernel_init)
        norm = self.norm(_KERAS_EPSILON, train=train) if self.batch_norm else _no_norm
        x = nn.relu(conv(self.width, name="stem")(x, norm(name="stem_norm")))
        blocks = (self.depth - 2) // 6
        for stage in 1, 2, 3:
            width, first = self.width * 2 ** (stage - 1), 1
            if stage > 1:  # its first block halves the map, so it is not like the others
                layers, first = ((width, 3, 2), (width, 3, 1)), 2
                block = self.rematerialised(ResidualBlock)
                x = block(layers, conv, norm, False, name=f"stage{stage}_block1")(x)
            if first <= blocks:
                layers, name = ((width, 3, 1), (width, 3, 1)), f"stage{stage}_block{first}-{blocks}"
                x = self.apply_stack(ResidualBlock(layers, conv, norm, False, name=name), x)
        x = self.perturb("feature_map", x)
        embedding = Dropout(self.dropout, name="dropout")(x.mean((1, 2)), train=train, keys=keys)
        return Features(embedding, x)
