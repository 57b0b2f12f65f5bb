"""The decoder's resize as array operations, so that an exported model can take any image size."""

import jax
import jax.numpy as jnp
from jax import lax

from rootleaf.input_pipeline.decoding import Decoder


def _weights(source_size: int, other_side: int, decoder: Decoder) -> jax.Array:
    """Return [image_size, source_size]. The sizes may be symbolic."""
    size, length = decoder.image_size, jnp.asarray(source_size, jnp.int32)
    cropping = decoder.fit == "crop"
    kept = jnp.minimum(length, jnp.asarray(other_side, jnp.int32)) if cropping else length
    # Distances between pixel centres, in whole units of 1 / (2 * size) source pixels.
    centres = (2 * lax.iota(jnp.int32, size)[:, None] + 1) * kept + (length - kept) * size
    offsets = centres - (2 * lax.iota(jnp.int32, source_size) + 1) * size
    if decoder.interpolation == "nearest":
        return ((offsets >= -size) & (offsets < size)).astype(jnp.float32)
    # A triangle, widened when shrinking so that every source pixel counts, as in Pillow.
    weights = jnp.maximum(2 * jnp.maximum(kept, size) - jnp.abs(offsets), 0).astype(jnp.float32)
    return weights / weights.sum(axis=1, keepdims=True)


def resize(images: jax.Array, decoder: Decoder) -> jax.Array:
    """Resize uint8 [images, height, width, 3]. Like Pillow, round after each direction."""
    x = images.astype(jnp.float32)
    for axis in (2, 1):  # each pass moves its axis to the end
        weights = _weights(images.shape[axis], images.shape[3 - axis], decoder)
        x = jnp.floor(jnp.tensordot(x, weights, (axis, 1), precision="highest") + 0.5)
    return x.transpose(0, 3, 2, 1)
