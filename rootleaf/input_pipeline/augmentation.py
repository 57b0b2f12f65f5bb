"""Keras's ImageDataGenerator as one warp on the device: bilinear, with edge pixels repeated."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    shift: float = 0.0
    zoom: float = 0.0
    rotation_degrees: float = 0.0
    shear_degrees: float = 0.0

    def draw(self, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Return the matrix and offset that take an output (row, column) to an input one."""
        turn, slant, down, right, tall, wide, coin = jax.random.uniform(key, (7,), minval=-1)
        angle = jnp.radians(turn * self.rotation_degrees)
        shear = jnp.radians(slant * self.shear_degrees)
        mirror = jnp.where(self.flip & (coin < 0), -1, 1)

        def rotate(row: jax.Array | float, column: jax.Array | float) -> jax.Array:
            cos, sin = jnp.cos(angle), jnp.sin(angle)
            return jnp.stack([cos * row - sin * column, sin * row + cos * column])

        # Rotation x shear x zoom x flip, spelt out: accelerators round a matrix product's inputs.
        row_step = rotate(1.0, 0.0) * (1 + tall * self.zoom)
        column_step = rotate(-jnp.sin(shear), jnp.cos(shear)) * (1 + wide * self.zoom) * mirror
        centre = (size - 1) / 2
        shift = rotate(down, right) * self.shift * size
        offset = centre + shift - (row_step + column_step) * centre
        return jnp.stack([row_step, column_step], axis=1), offset

    def __call__(self, keys: jax.Array, images: jax.Array) -> jax.Array:
        """Augment square float `images`, with one key for each."""
        if self == Augmentation():
            return images
        upright = not (self.rotation_degrees or self.shear_degrees)
        matrices, offsets = jax.vmap(lambda key: self.draw(key, images.shape[1]))(keys)
        return jax.vmap(warp_upright if upright else warp)(images, matrices, offsets)


def warp(image: jax.Array, matrix: jax.Array, offset: jax.Array) -> jax.Array:
    size = len(image)
    grid = jnp.arange(size, dtype=jnp.float32)
    source = (
        matrix[:, :1, None] * grid[:, None] + matrix[:, 1:, None] * grid + offset[:, None, None]
    )
    source = jnp.clip(source, 0, size - 1)
    low = jnp.floor(source)
    down, right = (source - low)[..., None]
    top, left = low.astype(jnp.int32)

    def row(y: jax.Array) -> jax.Array:
        pixel, beside = (image.at[y, x].get(mode="clip") for x in (left, left + 1))
        return pixel + (beside - pixel) * right

    upper = row(top)
    return upper + (row(top + 1) - upper) * down


def warp_upright(image: jax.Array, matrix: jax.Array, offset: jax.Array) -> jax.Array:
    """`warp` for a diagonal matrix, as two small products: gathers are slow on a TPU."""
    grid = jnp.arange(len(image), dtype=jnp.float32)
    source = jnp.clip(jnp.diag(matrix)[:, None] * grid + offset[:, None], 0, len(image) - 1)
    rows, columns = jnp.maximum(1 - jnp.abs(source[..., None] - grid), 0)
    return jnp.einsum("yh,hwc,xw->yxc", rows, image, columns, precision="highest")
