"""Training CRBMs one upon another, and handing their filters to a network."""

import contextlib
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import replacing
from rootleaf.input_pipeline.batching import Layout
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.scaling import Scaling, some_scaled
from rootleaf.input_pipeline.unlabelled import load_unlabelled
from rootleaf.methods.crbm.crbm import Crbm, Weights
from rootleaf.methods.crbm.learner import CrbmLearner
from rootleaf.methods.crbm.pictures import draw_filters
from rootleaf.nets.classifier import FROZEN, Classifier, FirstLayer, Variables
from rootleaf.nets.layers import max_pool
from rootleaf.runs.checkpoints import Damaged
from rootleaf.runs.metrics_log import Progress
from rootleaf.runs.model_folder import ELSEWHERE, ModelFolder
from rootleaf.runtime import devices
from rootleaf.training import loop
from rootleaf.training.experiment import Experiment, WarmStart, block_steps


def hand_over(layers: Sequence[FirstLayer], stack: Sequence[Weights], images: Any) -> Variables:
    """Return the stack as a backbone's first parameters.

    For ReLUs, each map is centred on the scaled `images`, and each layer gets the gain that He's
    random filters have there. Learned filters match the data, so with He's variance they would
    answer many times as strongly; and a sparse layer's own biases would silence it.
    """
    flat, x = {}, images
    for layer, (kernel, bias, _) in zip(layers, stack, strict=True):
        if FROZEN not in layer.path:
            response = Crbm(layer, gaussian=False).correlate(x, kernel)
            mean = response.mean((0, 1, 2))
            spread = jnp.mean((response - mean) ** 2)
            gain = jnp.where(spread > 0, jnp.sqrt(2 * jnp.mean(x * x) / spread), 1)
            kernel, bias = gain * kernel, -gain * mean
            x = max_pool(jax.nn.relu(gain * response + bias))
        path = "params", "backbone", *layer.path
        flat[*path, "kernel"], flat[*path, "bias"] = np.asarray(kernel), np.asarray(bias)
    return traverse_util.unflatten_dict(flat)


class Pretraining:
    """Calling it trains what is not yet trained, on one device, and returns the filters."""

    def __init__(
        self,
        config: ConfigDict,
        network: Classifier,
        labelled: Dataset,
        scaling: Scaling,
        path: Path,
    ) -> None:
        layers = network.backbone.first_layers
        if not layers:
            raise UserError(
                f"A {type(network.backbone).__name__} has no layer that a CRBM can pretrain. "
                "Choose another network, or empty pretrain.targets."
            )
        self._layers = layers if FROZEN in layers[0].path else layers[: config.pretrain.layers]
        self._config, self._labelled, self._scaling, self._path = config, labelled, scaling, path
        # A mistake must show now, and not after days of other networks' training. Once they have
        # been learned from, the images need not be kept.
        if config.pretrain.data and (Path(config.pretrain.data).exists() or not path.exists()):
            _ = self._data

    @functools.cached_property
    def _data(self) -> Dataset:
        data = load_unlabelled(self._config, self._labelled)
        with contextlib.suppress(Damaged):  # `_layer` goes back to a whole checkpoint
            self._check_same(data, Progress(**ModelFolder(self._path / "layer1").read_progress()))
        return data

    def _check_same(self, data: Dataset, progress: Progress) -> None:
        if progress.fingerprint not in ("", data.fingerprint()):
            raise UserError(
                f"{self._path} has learned from other images than those in {data.source}. "
                f"Give those as pretrain.data. {ELSEWHERE}"
            )

    def _experiment(
        self, folder: ModelFolder, below: list[Weights], start: WarmStart
    ) -> Experiment:
        config, settings, data = self._config, self._config.pretrain, self._data
        learner = CrbmLearner(
            Layout(settings.batch_size, block_steps=block_steps(settings.batch_size, data)),
            data.input_shape,
            runs_whole_blocks=not devices.on_cpu(),
            config=config,
            layers=self._layers,
            below=below,
        )
        return Experiment(
            config,
            folder,
            learner,
            data,
            self._scaling,
            outputs=0,
            seed=config.seed,
            epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            initial_variables=lambda _: learner.initial_variables(learner.key),
            warm_start=lambda: start,
            fingerprint=data.fingerprint(),
        )

    def _layer(self, below: list[Weights], start: WarmStart) -> tuple[Weights, WarmStart]:
        """Train the next layer if need be. `start` says how far those `below` it have got."""
        number = len(below) + 1
        folder = ModelFolder(self._path / f"layer{number}")
        with folder.locked(wait=True):
            folder.checkpoints.set_aside_damaged()
            progress = Progress(**folder.read_progress())
            stop = min(progress.total_steps or math.inf, self._config.max_steps or math.inf)
            if progress.step < stop or progress.early_start not in ("", start.steps):
                self._check_same(self._data, progress)
                images = len(self._data.splits[TRAIN])
                console.say(f"Pretraining layer {number} on {images:,} images")
                (run,) = loop.train([self._experiment(folder, below, start)])
                progress = run.progress
            weights = Weights(**folder.checkpoints.restore("training")["params"])
            with replacing(folder.path / "filters.png") as scratch:
                draw_filters(weights.kernel).save(scratch)
        unfinished = progress.step < progress.total_steps
        return weights, WarmStart(dict, f"{start.steps} {progress.step}", unfinished)

    @functools.cached_property
    def _filters(self) -> WarmStart:
        stack: list[Weights] = []
        start = WarmStart(dict, "", unfinished=False)
        for _ in self._layers:
            weights, start = self._layer(stack.copy(), start)
            stack.append(weights)
        images = functools.partial(some_scaled, self._labelled, self._scaling)
        return start._replace(variables=lambda: hand_over(self._layers, stack, images()))

    def __call__(self) -> WarmStart:
        return self._filters
