"""Parts such as a user would write, right and wrong."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class Net(nn.Module):
    width: int = 8
    dropout: float = 0.1
    pooled: bool = False

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.999)(x))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return x.mean((1, 2)) if self.pooled else x


class Perceptron(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        return nn.relu(nn.Dense(8)(x.reshape(x.shape[0], -1)))


class Tokens(nn.Module):
    def __call__(self, x, *, train):
        return x[:, 0]


class Untrainable(nn.Module):
    def __call__(self, x):
        return x


def noise(key, images, targets):
    return images + 0.1 * jax.random.normal(key, images.shape), targets


def halved(key, images, targets):
    return images[:, ::2], targets


def constant_loss(logits, targets):
    return 7 + 0 * logits[:, 0]


def mean_loss(logits, targets):
    return jnp.mean(optax.softmax_cross_entropy(logits, targets))


def clipped(schedule):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.noisy_sgd(schedule, 1e-6, key=0))
