"""A network, a loss and an augmentation of one's own. recipe.py trains with them."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Net(nn.Module):
    """Depthwise-separable blocks. It returns its last feature map, and rootleaf adds the head."""

    width: int = 32
    blocks: int = 2

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(self.width, (3, 3))(x)
        for _ in range(self.blocks):
            y = nn.Conv(self.width, (3, 3), feature_group_count=self.width)(x)
            y = nn.silu(nn.BatchNorm(use_running_average=not train)(y))
            x = x + nn.Dropout(0.1, deterministic=not train)(nn.Conv(self.width, (1, 1))(y))
        return nn.gelu(nn.Conv(2 * self.width, (3, 3), strides=2)(x))


def focal_loss(logits, targets):
    """Lin et al. (2017): images that are already easy count for less."""
    log_p = jax.nn.log_softmax(logits)
    return -jnp.sum(targets * (1 - jnp.exp(log_p)) ** 2 * log_p, axis=-1)


def noise(key, images, targets):
    return images + 0.05 * jax.random.normal(key, images.shape), targets
