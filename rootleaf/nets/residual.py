"""The residual block of He et al. (2016), in the forms that both ResNet families need."""

from collections.abc import Callable

import flax.linen as nn
import jax

from rootleaf.nets.batch_norm import BatchNorm
from rootleaf.nets.cpu.fusion import barrier
from rootleaf.nets.layers import Conv


class ResidualBlock(nn.Module):
    """relu(F(x) + shortcut(x)), where F is `layers` with a norm after each and ReLU between."""

    layers: tuple[tuple[int, int, int], ...]  # the features, size and stride of each convolution
    conv: Callable[..., Conv]
    norm: Callable[..., BatchNorm | None]
    normalise_shortcut: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for i, layer in enumerate(self.layers, 1):
            y = nn.relu(y) if i > 1 else y
            y = self.conv(*layer, name=f"conv{i}")(y, self.norm(name=f"norm{i}"))
        if x.shape != y.shape:
            stride = max(stride for _, _, stride in self.layers)
            norm = self.norm(name="shortcut_norm") if self.normalise_shortcut else None
            x = self.conv(y.shape[-1], 1, stride, name="shortcut")(x, norm)
        # Without the barrier, a block would compute the sums of all the blocks before it again.
        return barrier(nn.relu(x + y))
