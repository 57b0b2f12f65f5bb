"""Augmentation on the device: colour changes, a crop, and Keras's ImageDataGenerator as one warp.

The warp is bilinear, with edge pixels repeated.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from ml_collections import ConfigDict

_LUMA = (0.299, 0.587, 0.114)
_COLOUR, _CROP = 1, 2  # the draws that a key gives, beside the warp's


@dataclasses.dataclass(frozen=True)
class Augmentation:
    flip: bool = False
    alternate_flips: bool = False  # in place of `flip`
    shift: float = 0.0
    shift_pixels: int = 0
    zoom: float = 0.0
    rotation_degrees: float = 0.0
    shear_degrees: float = 0.0
    colour: float = 0.0
    crop: int = 0  # if the images are larger, a random square of this side is kept

    def draw(self, key: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Return the matrix and offset that take an output (row, column) to an input one."""
        turn, slant, down, right, tall, wide, coin = jax.random.uniform(key, (7,), minval=-1)
        angle = jnp.radians(turn * self.rotation_degrees)
        shear = jnp.radians(slant * self.shear_degrees)
        mirror = jnp.where((self.flip and not self.alternate_flips) & (coin < 0), -1, 1)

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

    def _recolour(self, key: jax.Array, image: jax.Array) -> jax.Array:
        changes = jax.random.uniform(jax.random.fold_in(key, _COLOUR), (3,), minval=-1)
        brightness, contrast, saturation = 1 + self.colour * changes
        grey = jnp.sum(image * jnp.array(_LUMA), axis=-1, keepdims=True)
        image = grey + (image - grey) * saturation
        return jnp.clip((grey.mean() + (image - grey.mean()) * contrast) * brightness, 0, 255)

    def _cut(self, key: jax.Array, image: jax.Array) -> jax.Array:
        side = min(self.crop or len(image), len(image))
        image = jnp.pad(image, [(self.shift_pixels,) * 2] * 2 + [(0, 0)], "reflect")
        corner = jax.random.randint(jax.random.fold_in(key, _CROP), (2,), 0, len(image) - side + 1)
        return lax.dynamic_slice(image, (*corner, 0), (side, side, 3))

    def __call__(
        self,
        keys: jax.Array,
        images: jax.Array,
        scale: Callable[[jax.Array], jax.Array] = lambda images: images,
        epoch: jax.Array | int = 0,
    ) -> jax.Array:
        """Augment square `images` from 0 to 255, with one key for each, and `scale` them."""
        pixel_sums = images.astype(jnp.int32).sum((1, 2, 3)) if self.alternate_flips else None
        images = images.astype(jnp.float32)
        # Colour needs the pixels' own units, and a mean image fits only before they move.
        images = scale(jax.vmap(self._recolour)(keys, images) if self.colour else images)
        if pixel_sums is not None:
            # The sum stands for the image: wherever it falls in the order, it is mirrored in
            # every other epoch.
            images = _mirrored((pixel_sums + epoch) % 2, images)
        if self.shift_pixels or 0 < self.crop < images.shape[1]:
            images = jax.vmap(self._cut)(keys, images)
        upright = not (self.rotation_degrees or self.shear_degrees)
        if upright and not (self.shift or self.zoom):
            if not self.flip:
                return images
            return _mirrored(jax.vmap(lambda key: self.draw(key, 1)[0][1, 1] < 0)(keys), images)
        matrices, offsets = jax.vmap(lambda key: self.draw(key, images.shape[1]))(keys)
        return jax.vmap(warp_upright if upright else warp)(images, matrices, offsets)


def augmentation_for(config: ConfigDict) -> Augmentation:
    names = {field.name for field in dataclasses.fields(Augmentation)} - {"crop"}
    return Augmentation(**{name: config.augment[name] for name in names}, crop=config.image_size)


def _mirrored(chosen: jax.Array, images: jax.Array) -> jax.Array:
    return jnp.where(chosen[:, None, None, None], images[:, :, ::-1], images)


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
