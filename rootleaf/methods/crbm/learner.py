"""One layer of a stack of CRBMs, in the form that the training loop takes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rootleaf.input_pipeline.batching import PRETRAIN, Batch, stream_key
from rootleaf.input_pipeline.scaling import scale
from rootleaf.methods.crbm.crbm import Crbm, Penalties, Weights
from rootleaf.nets.cdbn import whiten
from rootleaf.nets.classifier import FirstLayer, Variables
from rootleaf.nets.layers import centre_crop
from rootleaf.training.step import Hyperparameters, Learner, Metrics, TrainState


@dataclasses.dataclass(frozen=True, eq=False)
class CrbmLearner(Learner):
    config: ConfigDict
    layers: Sequence[FirstLayer]
    below: Sequence[Weights]  # the layers that are already trained; it trains the next

    @property
    def depth(self) -> int:
        return len(self.below)

    @property
    def key(self) -> jax.Array:
        return jax.random.fold_in(stream_key(self.config.seed, PRETRAIN), self.depth)

    def _crbm(self, depth: int) -> Crbm:
        return Crbm(self.layers[depth], gaussian=depth == 0)

    def initial_variables(self, key: jax.Array) -> Variables:
        channels = self.layers[self.depth - 1].features if self.depth else 3
        weights = self._crbm(self.depth).initial_weights(jax.random.fold_in(key, 0), channels)
        return {"params": weights._asdict()}

    def create_state(self, variables: Variables) -> TrainState:
        return Crbm.create_state(Weights(**variables["params"]), self.config.pretrain.learning_rate)

    def preprocess(self, step: jax.Array, hyper: Hyperparameters, batch: Batch) -> jax.Array:
        """Return the visible units: whitened images, or the pooled output of the layers below."""
        x = scale(batch.inputs.reshape(-1, *self.input_shape), hyper.scaling)
        x = whiten(centre_crop(x, self.config.image_size))
        for depth, weights in enumerate(self.below):
            x = self._crbm(depth).pooled(weights, x)
        return x

    def train_step(
        self, state: TrainState, hyper: Hyperparameters, examples: jax.Array
    ) -> tuple[TrainState, Metrics]:
        settings, depth = self.config.pretrain, self.depth
        is_early = state.step // hyper.steps_per_epoch < settings.momentum_epoch
        state, diagnostics = self._crbm(depth).step(
            state,
            jax.random.fold_in(self.key, state.step + 1),
            examples,
            jnp.where(is_early, *settings.momentum),
            Penalties(settings.sparsity[depth], settings.sparsity_gain, settings.l2[depth]),
        )
        means = diagnostics._asdict()
        values = {"learning_rate": means.pop("learning_rate")}
        return state, Metrics({name: len(examples) * mean for name, mean in means.items()}, values)
