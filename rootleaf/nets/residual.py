"""The residual block of He et al. (2016), in the forms that both ResNet families need."""

from collections.abc import Callable

import flax.linen as nn
import jax

Layer = Callable[..., Callable[[jax.Array], jax.Array]]


class ResidualBlock(nn.Module):
    """relu(F(x) + shortcut(x)), where F is `layers` with a norm after each and ReLU between."""

    layers: tuple[tuple[int, int, int], ...]  # the features, size and stride of each convolution
    conv: Layer
    norm: Layer
    normalise_shortcut: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for i, layer in enumerate(self.layers, 1):
            y = self.conv(*layer, name=f"conv{i}")(nn.relu(y) if i > 1 else y)
            y = self.norm(name=f"norm{i}")(y)
        if x.shape != y.shape:
            stride = max(stride for _, _, stride in self.layers)
            x = self.conv(y.shape[-1], 1, stride, name="shortcut")(x)
            if self.normalise_shortcut:
                x = self.norm(name="shortcut_norm")(x)
        return nn.relu(x + y)
