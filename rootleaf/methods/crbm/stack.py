"""Training CRBMs one upon another, and handing their filters to a network."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import lax
from ml_collections import ConfigDict

from rootleaf import console
from rootleaf.errors import Interrupted, UserError
from rootleaf.files import replacing
from rootleaf.input_pipeline.batching import PRETRAIN, Block, Feed, Layout, stream_key
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.scaling import Scaling, scale, some_scaled
from rootleaf.input_pipeline.unlabelled import load_unlabelled
from rootleaf.methods.crbm.crbm import Crbm, Penalties, Watched, Weights
from rootleaf.methods.crbm.pictures import draw_filters
from rootleaf.nets.cdbn import whiten
from rootleaf.nets.classifier import FROZEN, Classifier, FirstLayer, Variables
from rootleaf.nets.layers import centre_crop, max_pool
from rootleaf.runs.checkpoints import Damaged
from rootleaf.runs.metrics_log import open_after
from rootleaf.runs.model_folder import ELSEWHERE, ModelFolder
from rootleaf.runtime.signals import deferred_signals
from rootleaf.training.fitting import Start
from rootleaf.training.step import State

_BLOCK_VALUES = 1_500_000  # of input, in one dispatch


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
        self._crbms = [Crbm(layer, gaussian=not i) for i, layer in enumerate(self._layers)]
        self._config, self._labelled, self._scaling, self._path = config, labelled, scaling, path
        # A mistake must show now, and not after days of other networks' training. Once they have
        # been learned from, the images need not be kept.
        if config.pretrain.data and (Path(config.pretrain.data).exists() or not path.exists()):
            _ = self._data

    @functools.cached_property
    def _data(self) -> Dataset:
        data = load_unlabelled(self._config, self._labelled)
        with contextlib.suppress(Damaged):  # `_layer` goes back to a whole checkpoint
            self._check_same(data, ModelFolder(self._path / "layer1").read_progress())
        return data

    def _check_same(self, data: Dataset, progress: dict[str, Any]) -> None:
        if progress.get("data", data.fingerprint()) != data.fingerprint():
            raise UserError(
                f"{self._path} has learned from other images than those in {data.source}. "
                f"Give those as pretrain.data. {ELSEWHERE}"
            )

    def _visible(self, below: Sequence[Weights], pixels: jax.Array) -> jax.Array:
        x = scale(pixels.reshape(-1, *self._data.input_shape), self._scaling)
        x = whiten(centre_crop(x, self._config.image_size))
        for crbm, weights in zip(self._crbms, below, strict=False):
            x = crbm.pooled(weights, x)
        return x

    def _program(self, depth: int, per_epoch: int) -> Callable[..., tuple[State, Watched]]:
        """Return a function that steps through a block up to `end`, and sums what it watches."""
        settings = self._config.pretrain
        penalties = Penalties(settings.sparsity[depth], settings.sparsity_gain, settings.l2[depth])
        key = jax.random.fold_in(stream_key(self._config.seed, PRETRAIN), depth)

        def run(state: State, sums: Watched, below: Any, block: Block, end: int) -> Any:
            def body(_: Any, carry: tuple[State, Watched]) -> tuple[State, Watched]:
                state, sums = carry
                epoch, into = jnp.divmod(state.step, per_epoch)
                visible = self._visible(below, block.inputs[0, into % block.inputs.shape[1]])
                momentum = jnp.where(epoch < settings.momentum_epoch, *settings.momentum)
                step_key = jax.random.fold_in(key, state.step + 1)
                state, watched = self._crbms[depth].step(
                    state, step_key, visible, momentum, penalties
                )
                return state, jax.tree.map(jnp.add, sums, watched)

            return lax.fori_loop(state.step, end, body, (state, sums))

        return jax.jit(run)

    def _first_state(self, depth: int) -> State:
        key = jax.random.fold_in(stream_key(self._config.seed, PRETRAIN), depth)
        channels = self._layers[depth - 1].features if depth else 3
        rate = self._config.pretrain.learning_rate
        return self._crbms[depth].first_state(jax.random.fold_in(key, 0), channels, rate)

    def _train(
        self, folder: ModelFolder, below: list[Weights], state: State, progress: dict[str, Any]
    ) -> State:
        config, depth, step = self._config, len(below), int(state.step)
        size, rows = config.pretrain.batch_size, self._data.splits[TRAIN]
        self._check_same(self._data, progress)
        progress["data"] = self._data.fingerprint()
        values = size * math.prod(self._data.input_shape)
        layout = Layout(size, block_steps=min(max(_BLOCK_VALUES // values, 1), 50))
        mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("one",))
        feed = Feed(self._data, layout, config.seed, mesh, resident=False)
        per_epoch = feed.steps_per_epoch
        progress["end"] = config.pretrain.epochs * per_epoch
        stop = min(progress["end"], config.max_steps or progress["end"])
        program, sums = self._program(depth, per_epoch), Watched(*np.float32(progress["sums"]))
        state, sums = jax.device_put((state, sums), jax.NamedSharding(mesh, jax.P()))
        console.say(f"Pretraining layer {depth + 1} on {len(rows):,} images, from step {step:,}")

        saved_at = time.monotonic()
        with (
            deferred_signals() as signals,
            console.progress("Pretraining", stop, "steps", done=step) as advance,
            open_after(folder.metrics, step // per_epoch) as log,
        ):
            for block, end in feed.spans(step, stop):
                state, sums = jax.block_until_ready(program(state, sums, below, block, end))
                advance(end - step)
                step = end
                if step % per_epoch == 0:
                    point = {"step": step, "epoch": step // per_epoch}
                    means = {name: float(v) / per_epoch for name, v in sums._asdict().items()}
                    log.write(json.dumps(point | means).encode() + b"\n")
                    log.flush()
                    line = "Epoch {epoch}: reconstruction error {reconstruction_error:.4f}"
                    console.say(line.format(**point, **means))
                    sums = jax.tree.map(jnp.zeros_like, sums)
                overdue = time.monotonic() - saved_at >= config.checkpoint_every_seconds
                if overdue or signals.caught or step == stop:
                    if not np.isfinite(state.params.kernel).all():
                        raise UserError(
                            f"The CRBM's weights are not finite at step {step:,}. "
                            "Start a new run with a lower pretrain.learning_rate."
                        )
                    with replacing(folder.path / "filters.png") as scratch:
                        draw_filters(state.params.kernel).save(scratch)
                    progress["sums"] = [float(value) for value in sums]
                    folder.checkpoints.save(state, state.params._asdict(), progress)
                    saved_at = time.monotonic()
                    if signals.caught:
                        raise Interrupted(step, signals.caught)
        return state

    def _layer(self, below: list[Weights], steps_below: str) -> tuple[State, bool]:
        """Bring a layer up to date, and say whether max_steps has stopped it."""
        folder = ModelFolder(self._path / f"layer{len(below) + 1}")
        checkpoints, state = folder.checkpoints, self._first_state(len(below))
        with folder.locked(wait=True):
            checkpoints.set_aside_damaged()
            progress: dict[str, Any] = {"below": steps_below, "sums": [0] * 4, "end": math.inf}
            if saved := folder.read_progress():
                if saved["below"] == steps_below:
                    state, progress = checkpoints.restore_training(state), saved
                else:  # max_steps has been raised, and the layers below have trained on
                    checkpoints.clear()
            if int(state.step) < min(progress["end"], self._config.max_steps or math.inf):
                state = self._train(folder, below, state, progress)
        return jax.device_get(state), int(state.step) < progress["end"]

    @functools.cached_property
    def _start(self) -> Start:
        stack: list[Weights] = []
        steps, cut_short = "", False
        for _ in self._layers:
            state, cut_short = self._layer(stack, steps)
            stack, steps = [*stack, state.params], f"{steps} {state.step}"
        images = functools.partial(some_scaled, self._labelled, self._scaling)
        return Start(lambda: hand_over(self._layers, stack, images()), steps, cut_short)

    def __call__(self) -> Start:
        return self._start
