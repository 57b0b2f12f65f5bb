"""The root and leaf networks of Katole et al. (2015): its Table 1, and Tables 2 and 3."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
import jax

from rootleaf.errors import UserError
from rootleaf.nets.classifier import Backbone, Features, FirstLayer
from rootleaf.nets.initializers import he_normal
from rootleaf.nets.layers import Conv, dense_layers, flatten
from rootleaf.nets.pooling import OverlappingPool

Layers = tuple[tuple[int, int, int, int], ...]  # features, size, stride and padding


class Stage(nn.Module):
    """Convolutions with ReLU, then a pool."""

    layers: Layers
    stochastic: bool
    pool_padding: int
    train: bool

    @nn.compact
    def __call__(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        for i, layer in enumerate(self.layers, 1):
            x = nn.relu(Conv(*layer, kernel_init=he_normal, name=f"conv{i}")(x))
        pool = OverlappingPool(self.stochastic, self.pool_padding, name="pool")
        return pool(x, train=self.train, keys=keys)


class _Katole(Backbone):
    width: int = 64  # of the first convolution; the others are multiples of it
    dense_widths: tuple[int, ...] = ()
    dropout: float = 0.5
    pooling: str = "max"

    smallest_image: ClassVar[int] = 33
    stem: ClassVar[tuple[int, int, int]]  # size, stride and padding
    stages: ClassVar[tuple[tuple[int, int], ...]]  # the multiple of `width`, and how many layers
    last_multiple: ClassVar[int]

    def __post_init__(self) -> None:
        if self.pooling not in ("max", "stochastic"):
            raise UserError(f"pooling is {self.pooling!r}, but must be max or stochastic.")
        super().__post_init__()

    @property
    def kernel_init(self) -> Callable[..., jax.Array]:
        # For the head. Each pool raises the scale, so He's would give large first logits, and the
        # steps that shrink them can switch off every ReLU for good.
        return nn.initializers.normal(0.01)

    @property
    def first_layers(self) -> tuple[FirstLayer, ...]:
        return (
            FirstLayer(("stage1", "conv1"), self.width, *self.stem),
            FirstLayer(("stage2", "conv1"), 2 * self.width),
        )

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, keys: jax.Array | None = None) -> Features:
        stages: list[Layers] = [((self.width, *self.stem),)]
        stages += [((self.width * times, 3, 1, 1),) * count for times, count in self.stages]
        for i, layers in enumerate(stages, 1):
            # Only the last pool is padded: that alone gives the tables' 7x7 maps.
            padding, stochastic = int(i == len(stages)), self.pooling == "stochastic"
            stage = self.rematerialised(Stage)(layers, stochastic, padding, train, name=f"stage{i}")
            x = stage(x, keys)
        x = nn.relu(Conv(self.width * self.last_multiple, 1, kernel_init=he_normal, name="mix")(x))
        x = self.perturb("feature_map", x)
        hidden = dense_layers(flatten(x), self.dense_widths, self.dropout, he_normal, train, keys)
        return Features(hidden, x)


class KatoleRoot(_Katole):
    dense_widths: tuple[int, ...] = (4096, 2048)

    stem: ClassVar = (3, 1, 0)
    stages: ClassVar = ((2, 2), (4, 2), (6, 3), (8, 3))
    last_multiple: ClassVar[int] = 4


class KatoleLeaf(_Katole):
    dense_widths: tuple[int, ...] = (2048, 2048)

    stem: ClassVar = (7, 2, 1)
    stages: ClassVar = ((2, 2), (4, 2), (6, 2))
    last_multiple: ClassVar[int] = 2
