"""A trained model, from nothing but its run folder."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from PIL import Image

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.inference.heat_maps import evidence, heat_map
from rootleaf.inference.one_network import OneNetwork
from rootleaf.inference.root_and_leaves import RootAndLeaves
from rootleaf.inference.search import best_columns
from rootleaf.input_pipeline.dataset import decoder_for
from rootleaf.input_pipeline.decoding import Encoded, is_dim
from rootleaf.input_pipeline.parallel import decode_slabs
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices
from rootleaf.training.evaluation import NetworkRunner, embedding_of, logits_of

Picture = PathLike | bytes | np.ndarray | Image.Image
Result = TypeVar("Result")


class Prediction(NamedTuple):
    label: str
    probability: float
    level: str = "class"  # or "group"


def _encoded(picture: Picture) -> Encoded:
    if isinstance(picture, str | os.PathLike):
        return Path(picture).expanduser()
    return picture if isinstance(picture, bytes | Image.Image) else np.asarray(picture)


class Model:
    """`classes` holds the names, in label order. `groups` is empty if the run has none.

    `network` is the Linen module, and `variables` are its own. With leaves, they are the root's.
    """

    def __init__(self, workdir: PathLike, memory_limit_gb: float | None = None) -> None:
        self._folder = RunFolder(workdir)
        record = self._folder.read()
        devices.cache_compilation()
        self.classes = record.classes
        self.groups = record.taxonomy.groups if record.taxonomy else []
        self.decoder = decoder_for(record.config)
        self.networks: OneNetwork | RootAndLeaves
        if record.config.hierarchy.kind == "leaves":
            self.networks = RootAndLeaves(self._folder, record, memory_limit_gb)
        else:
            self.networks = OneNetwork(self._folder, record)
        self.network: Classifier = record.network
        self.variables: Variables = self.networks.variables
        self._logits = NetworkRunner(logits_of, self.network)
        self._features = NetworkRunner(embedding_of, self.network)
        # The partial is this model's own, so that what JAX compiles for it is freed with it.
        self._evidence = jax.jit(functools.partial(evidence), static_argnums=0)

    @functools.cached_property
    def history(self) -> dict[str, np.ndarray]:
        """The log as columns of one length, with NaN where a point lacks a value."""
        points = self._folder.read_metrics()
        names = dict.fromkeys(name for point in points for name in point)
        return {name: np.array([point.get(name, np.nan) for point in points]) for name in names}

    def check_has_groups(self) -> None:
        if not self.groups:
            raise UserError(
                f"The classes of {self._folder.path} are not in groups. To add some, repeat its "
                "train command with --config.groups=FILE.csv."
            )

    def attempts(
        self, pictures: list[Picture], run: Callable[[np.ndarray], Iterable[Result]]
    ) -> Iterator[Result | str]:
        """Yield what `run` makes of each picture's pixels, or what is wrong with the picture."""
        for slab in decode_slabs(self.decoder, map(_encoded, pictures), self.networks.slab_images):
            problems = [decoded.problem for decoded in slab]
            if is_dim(*(decoded.peak for decoded in slab)):
                console.warn("Some 16-bit images are nearly black: this run has no value_range.")
            pixels = np.array([decoded.pixels for decoded in slab if not decoded.problem])
            slab.clear()  # a hierarchy's slabs are large
            results = iter(run(pixels) if len(pixels) else ())
            yield from (problem or next(results) for problem in problems)

    def _results(
        self, images: Iterable[Picture], run: Callable[[np.ndarray], Iterable[Result]]
    ) -> Iterator[Result]:
        if isinstance(images, np.ndarray | jax.Array):
            images = np.asarray(images)
        # [N, height, width] is a batch of grey images, unless its last axis could be colours.
        one_array = isinstance(images, np.ndarray) and (
            images.ndim < 3 or (images.ndim == 3 and images.shape[-1] <= 4)
        )
        if one_array or isinstance(images, str | os.PathLike | bytes | Image.Image):
            raise UserError("A model takes a list of images. For one, pass [image].")
        pictures = list(images)
        for i, outcome in enumerate(self.attempts(pictures, run)):
            if isinstance(outcome, str):
                picture = _encoded(pictures[i])
                name = picture if isinstance(picture, Path) else f"Image {i}"
                raise UserError(f"{name}: {outcome}")
            yield outcome

    def _table(
        self, images: Iterable[Picture], run: Callable[[np.ndarray], np.ndarray], columns: int
    ) -> np.ndarray:
        return np.fromiter(self._results(images, run), np.dtype((np.float32, (columns,))))

    def logits(self, images: Iterable[Picture]) -> np.ndarray:
        """Return [images, classes]. A root and leaves give the logarithms of the probabilities."""
        if isinstance(self.networks, RootAndLeaves):
            return self._table(images, self.networks.scores, len(self.classes))
        run = functools.partial(self._logits, self.networks.on_devices)
        return self._table(images, run, len(self.classes))

    def features(self, images: Iterable[Picture]) -> np.ndarray:
        """Return [images, width]: the embeddings that the head sees."""
        run = functools.partial(self._features, self.networks.on_devices)
        return self._table(images, run, len(self.variables["params"]["head"]["kernel"]))

    def probabilities(self, images: Iterable[Picture]) -> np.ndarray:
        """Return [images, classes] for paths, encoded bytes, Pillow images or uint8 arrays."""
        scores = self._table(images, self.networks.scores, len(self.classes))
        return np.exp(scores, out=scores)

    def group_probabilities(self, images: Iterable[Picture]) -> np.ndarray:
        """Return [images, groups]. A root gives this with no leaf."""
        self.check_has_groups()
        return np.exp(self._table(images, self.networks.group_scores, len(self.groups)))

    def draw_heat_maps(self, pixels: np.ndarray, labels: Sequence[int]) -> list[Image.Image]:
        """Return Grad-CAM for each of the resized images and its label."""
        drawn = {}
        taxonomy = self.networks.taxonomy  # by group, so that each leaf is loaded once
        for i in np.argsort(taxonomy.group_of[list(labels)] if taxonomy else labels).tolist():
            network, variables, output = self.networks.deciding(labels[i])
            heat = self._evidence(network, variables, output, pixels[i])
            drawn[i] = heat_map(np.asarray(heat), pixels[i], network.crop)
        return [drawn[i] for i in range(len(labels))]

    def heat_maps(self, images: Iterable[Picture]) -> list[Image.Image]:
        """Return each image as the network sees it, lit where it shows its likeliest class."""

        def run(pixels: np.ndarray) -> list[Image.Image]:
            labels = self.networks.best(pixels, 1, False)[0]
            return self.draw_heat_maps(pixels, labels[:, 0].tolist())

        return list(self._results(images, run))

    def ranker(
        self, top_k: int, level: str, search: str, min_probability: float
    ) -> Callable[[np.ndarray], list[list[Prediction]]]:
        """Return the function from pixels to what `predict` gives."""
        for name, value, allowed in (
            ("level", level, ("class", "group")),
            ("search", search, ("exact", "routed")),
        ):
            if value not in allowed:
                raise UserError(f"{name} is {value!r}, but must be {' or '.join(allowed)}.")
        if top_k < 1 or not 0 <= min_probability <= 1:
            raise UserError("top_k must be 1 or more, and min_probability from 0 to 1.")
        if level == "group" or search == "routed" or min_probability:
            self.check_has_groups()

        def groups(scores: np.ndarray) -> list[list[Prediction]]:
            rows = zip(best_columns(scores, top_k).tolist(), np.exp(scores), strict=True)
            return [
                [Prediction(self.groups[g], float(p[g]), "group") for g in gs] for gs, p in rows
            ]

        def classes(pixels: np.ndarray) -> list[list[Prediction]]:
            labels, scores, group_scores = self.networks.best(pixels, top_k, search == "routed")
            answers = [
                [Prediction(self.classes[i], p) for i, p in zip(*row, strict=True) if i >= 0]
                for row in zip(labels.tolist(), np.exp(scores).tolist(), strict=True)
            ]
            if not min_probability:
                return answers
            return [
                wide if fine[0].probability < min_probability <= wide[0].probability else fine
                for fine, wide in zip(answers, groups(group_scores), strict=True)
            ]

        return classes if level == "class" else lambda x: groups(self.networks.group_scores(x))

    def predict(
        self,
        images: Iterable[Picture],
        top_k: int = 1,
        *,
        level: str = "class",
        search: str = "exact",
        min_probability: float = 0.0,
    ) -> list[list[Prediction]]:
        """Return each image's likeliest classes, or with `level="group"` its likeliest groups.

        `search="routed"` looks only in the likeliest group. An image whose best class is below
        `min_probability`, and whose best group is not, gets groups for its answer.
        """
        return list(self._results(images, self.ranker(top_k, level, search, min_probability)))


def load(workdir: PathLike, memory_limit_gb: float | None = None) -> Model:
    """Open the last checkpoint of the run in `workdir`. The limit is for a hierarchy's leaves."""
    return Model(workdir, memory_limit_gb)
