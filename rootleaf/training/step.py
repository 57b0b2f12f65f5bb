"""The training step: pure, and the same program for every device."""

import dataclasses
import functools
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import lax
from ml_collections import ConfigDict

from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.batching import Block, Layout
from rootleaf.input_pipeline.scaling import Scaling, scale
from rootleaf.nets.classifier import Classifier, Variables
from rootleaf.runtime import devices
from rootleaf.training.optimizer import Pace, constrain, make_optimizer, make_schedule


class State(NamedTuple):
    step: Any  # how many have been taken
    params: Any
    batch_stats: Any
    optimizer: Any


class Orders(NamedTuple):
    """What a dispatch needs besides the state and the data."""

    steps: Any  # how many to take; they must lie in one block
    key: jax.Array
    scaling: Scaling
    class_weights: Any
    group_of: Any  # each class's group
    pace: Pace


class Sums(NamedTuple):
    """Over the images of a step. The loss leaves out any L2 penalty."""

    loss: Any
    correct: Any


class History(NamedTuple):
    """One entry for each step of a dispatch."""

    loss: Any
    correct: Any
    learning_rate: Any
    gradient_norms: dict[str, Any]  # by layer, if they are logged


@dataclasses.dataclass(frozen=True)
class Learner:
    """A network, and how it learns from inputs of one shape."""

    network: Classifier
    config: ConfigDict
    layout: Layout
    input_shape: tuple[int, ...]
    augmentation: Augmentation
    dtype: jnp.dtype

    @property
    def _axis(self) -> str | None:
        """Even over one device, a sum is a copy."""
        return devices.AXIS if self.layout.devices > 1 else None

    def first_state(self, variables: Variables) -> State:
        params, stats = variables["params"], variables.get("batch_stats", {})
        optimizer = make_optimizer(self.config.optimizer, optax.constant_schedule(0))
        return State(jnp.zeros((), jnp.int32), params, stats, optimizer.init(params))

    def _losses(self, logits: jax.Array, labels: jax.Array, orders: Orders) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        if share := self.config.label_smoothing:
            real = orders.class_weights > 0  # a leaf's spare outputs get none
            losses += share * (-jax.nn.log_softmax(logits).mean(-1, where=real) - losses)
        group_of = orders.group_of
        if weight := self.config.hierarchy.group_loss:
            own_group = jax.nn.logsumexp(logits, -1, where=group_of == group_of[labels, None])
            losses += weight * (jax.nn.logsumexp(logits, -1) - own_group)
        return jnp.asarray(losses)

    def _forward(
        self, params: Any, stats: Any, x: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, Any]:
        outputs, updated = self.network.with_backbone(axis_name=self._axis).apply(
            {"params": params, "batch_stats": stats},
            x.astype(self.dtype),
            train=True,
            keys=keys,
            mutable=["batch_stats"],
        )
        return outputs.logits, updated["batch_stats"]

    def gradients(self, state: State, orders: Orders, batch: Block) -> tuple[Any, Any, Sums]:
        """Return the whole batch's gradients, statistics and sums, from this device's share."""
        step_key = jax.random.fold_in(orders.key, state.step)
        positions = jnp.asarray(self.layout.positions)[lax.axis_index(devices.AXIS)]
        epoch = state.step // orders.pace.steps_per_epoch

        def objective(params: Any, part: Block, positions: jax.Array) -> tuple[jax.Array, Any]:
            keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(step_key, i)))(positions)
            x = part.inputs.reshape(-1, *self.input_shape)
            x = self.augmentation(keys[:, 0], x, lambda x: scale(x, orders.scaling), epoch)
            logits, stats = self._forward(params, state.batch_stats, x, keys[:, 1])
            losses = self._losses(logits, part.labels, orders)
            loss = jnp.sum(losses * orders.class_weights[part.labels])
            sums = Sums(loss, jnp.sum(logits.argmax(-1) == part.labels, dtype=jnp.float32))
            return loss / self.layout.batch_size, (stats, sums)

        def part(index: Any) -> Any:
            micro_batch = Block(batch.inputs[index], batch.labels[index])
            return jax.grad(objective, has_aux=True)(state.params, micro_batch, positions[index])

        parts = self.layout.micro_batches
        if parts == 1:
            total = part(0)
        else:
            zeros = jax.tree.map(
                jnp.zeros_like, (state.params, (state.batch_stats, Sums(0.0, 0.0)))
            )
            total = lax.fori_loop(0, parts, lambda i, t: jax.tree.map(jnp.add, t, part(i)), zeros)
        grads, (stats, sums) = total
        if self._axis:
            grads, sums = lax.psum((grads, sums), self._axis)
        return grads, jax.tree.map(lambda value: value / parts, stats), sums

    def _logged_kernels(self, params: Any) -> dict[str, jax.Array]:
        flat = traverse_util.flatten_dict(params) if self.config.log_gradient_norms else {}
        return {"/".join(path[:-1]): value for path, value in flat.items() if path[-1] == "kernel"}

    def _step(self, state: State, orders: Orders, batch: Block) -> tuple[State, History]:
        grads, stats, sums = self.gradients(state, orders, batch)
        settings, schedule = self.config.optimizer, make_schedule(self.config.schedule, orders.pace)
        update = make_optimizer(settings, schedule).update
        updates, optimizer = update(grads, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        params = constrain(params, settings.max_norm, settings.max_norm_per_filter)
        norms = jax.tree.map(optax.tree.norm, self._logged_kernels(grads))
        entry = History(*sums, schedule(state.step), norms)
        return State(state.step + 1, params, stats, optimizer), entry

    def _steps(self, state: State, orders: Orders, block: Block) -> tuple[State, History]:
        block_steps = self.layout.block_steps

        def body(i: jax.Array, carry: tuple[State, History]) -> tuple[State, History]:
            state, history = carry
            slot = state.step % orders.pace.steps_per_epoch % block_steps
            state, entry = self._step(state, orders, Block(*(part[slot] for part in block)))
            return state, jax.tree.map(lambda past, new: past.at[i].set(new), history, entry)

        zeros = jnp.zeros(block_steps)
        norms = dict.fromkeys(self._logged_kernels(state.params), zeros)
        return lax.fori_loop(0, orders.steps, body, (state, History(zeros, zeros, zeros, norms)))

    @functools.cached_property
    def run_steps(self) -> Any:
        """`(state, orders, block) -> (state, history)`.

        The count is a value, not a shape, so one program serves every dispatch, and a result
        does not depend on where dispatches begin and end.
        """
        return devices.data_parallel(self._steps, donate_first=True)

    @functools.cached_property
    def run_steps_together(self) -> Any:
        """`run_steps` for several runs: each argument, and the result, has an entry for each."""

        def run(*arguments: tuple[Any, ...]) -> list[tuple[State, History]]:
            stacked = (jax.tree.map(lambda *each: jnp.stack(each), *runs) for runs in arguments)
            results = jax.vmap(self._steps)(*stacked)
            return [jax.tree.map(itemgetter(i), results) for i in range(len(arguments[0]))]

        return devices.data_parallel(run)

    @functools.cached_property
    def measure_statistics(self) -> Any:
        """`(state, scaling, inputs) -> batch_stats` of that one batch, with no running average."""

        def measure(state: State, scaling: Scaling, inputs: jax.Array) -> Any:
            zeros = jax.tree.map(jnp.zeros_like, state.batch_stats)
            unused_keys = jax.random.split(jax.random.key(0), len(inputs))
            _, stats = self._forward(state.params, zeros, scale(inputs, scaling), unused_keys)
            share = 1 - self.network.backbone.norm_momentum
            return jax.tree.map(lambda value: value / share, stats)

        return devices.data_parallel(measure)
