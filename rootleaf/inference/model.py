"""A trained model, from nothing but its run folder."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.input_pipeline.dataset import decoder_for
from rootleaf.input_pipeline.decoding import Encoded, is_dim
from rootleaf.input_pipeline.parallel import decode_slabs
from rootleaf.nets.classifier import Variables
from rootleaf.training import devices
from rootleaf.training.evaluation import BatchedFunction, batch_size_for, logits_of
from rootleaf.training.run_folder import RunFolder

Picture = PathLike | bytes | np.ndarray | Image.Image


def _encoded(picture: Picture) -> Encoded:
    if isinstance(picture, str | os.PathLike):
        return Path(picture).expanduser()
    return picture if isinstance(picture, bytes | Image.Image) else np.asarray(picture)


class Model:
    """`classes` holds the names, in label order."""

    def __init__(self, workdir: PathLike) -> None:
        folder = RunFolder(workdir)
        record = folder.read()
        self.classes = record.classes
        self.decoder = decoder_for(record.config)
        self.network = record.network
        self.variables = folder.checkpoints.restore_model()
        self._run = BatchedFunction(self.apply)

    def apply(self, variables: Variables, pixels: jax.Array) -> jax.Array:
        """The pure function from resized uint8 images to probabilities."""
        return jax.nn.softmax(logits_of(self.network, variables, pixels))

    @functools.cached_property
    def _on_devices(self) -> Variables:
        devices.cache_compilation()
        return devices.replicate(self.variables)

    def attempts(self, pictures: list[Picture]) -> Iterator[np.ndarray | str]:
        """Yield each picture's probabilities in turn, or what is wrong with it."""
        side = self.decoder.image_size
        size = batch_size_for((side, side, 3), len(pictures))

        for slab in decode_slabs(self.decoder, map(_encoded, pictures), 8 * size):
            good = [decoded.pixels for decoded in slab if decoded.pixels is not None]
            batches = ((np.stack(good[i : i + size]),) for i in range(0, len(good), size))
            rows = itertools.chain.from_iterable(self._run(self._on_devices, batches, size))
            if is_dim(*(decoded.peak for decoded in slab)):
                console.warn("Some 16-bit images are nearly black: this run has no value_range.")
            yield from (decoded.problem or next(rows) for decoded in slab)

    def probabilities(self, images: Iterable[Picture]) -> np.ndarray:
        """Return [images, classes] for paths, encoded bytes, Pillow images or uint8 arrays."""
        one_array = isinstance(images, np.ndarray) and images.ndim < 4
        if one_array or isinstance(images, str | os.PathLike | bytes | Image.Image):
            raise UserError("probabilities() takes a list of images. For one, pass [image].")
        pictures = list(images)
        result = np.empty((len(pictures), len(self.classes)), np.float32)
        for i, outcome in enumerate(self.attempts(pictures)):
            if isinstance(outcome, str):
                picture = _encoded(pictures[i])
                name = picture if isinstance(picture, Path) else f"Image {i}"
                raise UserError(f"{name}: {outcome}")
            result[i] = outcome
        return result


def load(workdir: PathLike) -> Model:
    """Open the last checkpoint of the run in `workdir`."""
    return Model(workdir)
