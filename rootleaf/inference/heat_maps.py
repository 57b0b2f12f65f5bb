"""Grad-CAM (Selvaraju et al., 2017): which parts of an image speak for a class."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from rootleaf.input_pipeline.scaling import scale
from rootleaf.nets.classifier import PROBES, Classifier, Variables
from rootleaf.nets.layers import centre_crop

_SMALLEST_SIDE = 192
_GLOW = np.array([255, 196, 0])


@functools.partial(jax.jit, static_argnums=0)
def evidence(network: Classifier, variables: Variables, output: int, image: jax.Array) -> jax.Array:
    """Return the last feature map, weighted by the mean gradient of one logit in each channel."""
    x = scale(image[None], variables["scaling"])

    def logit(probe: jax.Array) -> tuple[jax.Array, Any]:
        probed = variables | {PROBES: {"backbone": {"feature_map": probe}}}
        logits, feature_map = network.apply(probed, x, train=False)
        return logits[0, output], feature_map

    shape = jax.eval_shape(logit, 0.0)[1].shape
    gradient, feature_map = jax.grad(logit, has_aux=True)(jnp.zeros(shape))
    return jax.nn.relu(feature_map[0] @ gradient[0].mean((0, 1)))


def heat_map(
    network: Classifier, variables: Variables, output: int, image: np.ndarray
) -> Image.Image:
    """Draw what the network sees of `image`: glowing where the evidence is, and dim elsewhere."""
    heat = np.asarray(evidence(network, variables, output, image))
    seen = np.asarray(centre_crop(jnp.asarray(image[None]), network.crop)[0])
    size = (max(len(seen), _SMALLEST_SIDE),) * 2
    smooth = Image.fromarray(heat / (heat.max() or 1)).resize(size, Image.Resampling.BILINEAR)
    level = np.asarray(smooth)[..., None]
    picture = np.asarray(Image.fromarray(seen).resize(size, Image.Resampling.BICUBIC))
    lit = picture * (0.3 + 0.7 * level) * (1 - 0.45 * level**2) + _GLOW * 0.45 * level**2
    return Image.fromarray(np.rint(lit).astype(np.uint8))
