"""Augmentation of a whole batch of scaled images, which may change the targets too."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

Extra = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]

_QUANTILES = np.linspace(0, 1, 1025)


def _beta(key: jax.Array, alpha: float, count: int) -> jax.Array:
    """Draw from Beta(alpha, alpha). JAX's sampler loops, and a GPU would wait for the host."""
    from scipy.special import betaincinv

    values = jnp.asarray(betaincinv(alpha, alpha, _QUANTILES))
    uniform = jax.random.uniform(key, (count,))
    return jax.scipy.ndimage.map_coordinates(values, [uniform * (len(values) - 1)], 1, "nearest")


def _boxes(key: jax.Array, sides: jax.Array, size: int) -> jax.Array:
    """Return a square mask for each side, centred anywhere, as [images, size, size, 1]."""
    centres = jax.random.uniform(key, (2, len(sides), 1), maxval=size)
    rows, columns = jnp.abs(jnp.arange(size) + 0.5 - centres) < sides[:, None] / 2
    return rows[:, :, None, None] & columns[:, None, :, None]


@dataclasses.dataclass(frozen=True)
class Mixing:
    """Each image is mixed with the one opposite it in the batch. With both kinds, half get each."""

    mixup: float = 0.0  # Zhang et al. (2018)
    cutmix: float = 0.0  # Yun et al. (2019)
    cutout: float = 0.0  # DeVries and Taylor (2017)
    extra: Extra | None = None

    def __bool__(self) -> bool:
        return bool(self.mixup or self.cutmix or self.cutout or self.extra)

    def _partner_weights(self, key: jax.Array, count: int, size: int) -> jax.Array:
        """Return how much of each pixel comes from the other image."""
        blend_key, area_key, place_key, choice_key = jax.random.split(key, 4)
        options = []
        if self.mixup:
            options.append(_beta(blend_key, self.mixup, count)[:, None, None, None])
        if self.cutmix:
            sides = size * jnp.sqrt(_beta(area_key, self.cutmix, count))
            options.append(_boxes(place_key, sides, size).astype(jnp.float32))
        return jnp.where(
            jax.random.bernoulli(choice_key, 0.5, (count, 1, 1, 1)), options[0], options[-1]
        )

    def __call__(
        self, key: jax.Array, images: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        cutout_key, mix_key, extra_key = jax.random.split(key, 3)
        count, size = images.shape[:2]
        if self.cutout:
            side = self.cutout * size if self.cutout < 1 else self.cutout
            images = jnp.where(_boxes(cutout_key, jnp.full(count, side), size), 0, images)
        if self.mixup or self.cutmix:
            weights = self._partner_weights(mix_key, count, size)
            images += weights * (images[::-1] - images)
            targets += weights.mean((1, 2)) * (targets[::-1] - targets)
        if self.extra:
            images, targets = self.extra(extra_key, images, targets)
        return images, targets
