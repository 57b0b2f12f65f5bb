"""Grad-CAM (Selvaraju et al., 2017): which parts of an image speak for a class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from rootleaf.input_pipeline.scaling import scale
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.nets.layers import centre_crop

_SMALLEST_SIDE = 192
_SALIENCY_CELLS = 14
_GLOW = np.array([255, 196, 0])


def evidence(network: Classifier, variables: Variables, output: int, image: jax.Array) -> jax.Array:
    """Return the last feature map, weighted by the mean gradient of one logit in each channel.

    A network that returns only an embedding has no such map. It gets the size of the gradient at
    each pixel (Simonyan et al., 2014), in cells of a few pixels.
    """
    x = scale(image[None], variables["scaling"])
    features: Any = network.apply(variables, x, train=False, method="features")

    def logit(perturbations: dict[str, jax.Array]) -> jax.Array:
        perturbed = variables | {"perturbations": {"backbone": perturbations}}
        logits: Any = network.apply(perturbed, x, train=False)
        return logits[0, output]

    zeros = {"image": jnp.zeros_like(centre_crop(x, network.crop))}
    if features.feature_map is None:
        saliency = jnp.abs(jax.grad(logit)(zeros)["image"][0]).max(-1)
        return jax.image.resize(saliency, (_SALIENCY_CELLS, _SALIENCY_CELLS), "linear")
    zeros["feature_map"] = jnp.zeros_like(features.feature_map)
    gradient = jax.grad(logit)(zeros)["feature_map"]
    return jax.nn.relu(jnp.sum(features.feature_map[0] * gradient[0].mean((0, 1)), axis=-1))


def heat_map(heat: np.ndarray, image: np.ndarray, crop: int) -> Image.Image:
    """Draw what the network sees of `image`: glowing where the evidence is, and dim elsewhere."""
    seen = np.asarray(centre_crop(jnp.asarray(image[None]), crop)[0])
    size = (max(len(seen), _SMALLEST_SIDE),) * 2
    smooth = Image.fromarray(heat / (heat.max() or 1)).resize(size, Image.Resampling.BILINEAR)
    level = np.asarray(smooth)[..., None]
    picture = np.asarray(Image.fromarray(seen).resize(size, Image.Resampling.BICUBIC))
    lit = picture * (0.3 + 0.7 * level) * (1 - 0.45 * level**2) + _GLOW * 0.45 * level**2
    return Image.fromarray(np.rint(lit).astype(np.uint8))
