"""The training step: pure, and the same program for every device."""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import lax

from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.batching import Batch, Layout
from rootleaf.input_pipeline.mixing import Mixing
from rootleaf.input_pipeline.scaling import Scaling, scale
from rootleaf.nets import stacks
from rootleaf.nets.classifier import MASKED_LOGIT, Classifier, Variables, with_batch_statistics
from rootleaf.runtime import devices
from rootleaf.training.evaluation import Evaluator
from rootleaf.training.losses import Loss
from rootleaf.training.optimizer import MakeOptimizer
from rootleaf.training.packing import pack

# Image i of a batch uses fold_in(step_key, i). These are larger than any i, so cannot collide.
_MIXING_KEY, _DROPOUT_KEY = 2**32 - 1, 2**32 - 2


class TrainState(NamedTuple):
    step: Any  # how many have been taken
    params: Any
    batch_stats: Any
    opt_state: Any
    ema: Any  # a moving average of `params` and `batch_stats`; empty if none is kept


class Hyperparameters(NamedTuple):
    """These are arguments and not constants, so seeds and leaves can share a compiled program."""

    key: jax.Array
    scaling: Scaling
    class_weights: Any  # 0 for a spare output of the head
    steps_per_epoch: Any
    epochs: Any
    learning_rate: Any


class Metrics(NamedTuple):
    sums: dict[str, Any]  # over the images of a step, to be logged as means
    values: dict[str, Any]  # to be logged as they are


def _whole_block(
    step: Callable[..., Any], state: TrainState, numbers: jax.Array, examples: Any, stop: jax.Array
) -> tuple[TrainState, jax.Array]:
    """Take all the steps in `numbers`, but keep only those from the state's own up to `stop`."""
    is_single = len(numbers) == 1
    packed, unpack = pack(state, skip=is_single)

    def body(packed: Any, inputs: Any) -> tuple[Any, jax.Array]:
        (number, examples), old = inputs, unpack(packed)
        new, row = step(old, examples)
        keep_if_due = functools.partial(jnp.where, (old.step == number) & (number < stop))
        return jax.tree.map(keep_if_due, pack(new, skip=is_single)[0], packed), row

    if is_single:  # to XLA's CPU backend, even an unrolled scan is a loop
        packed, row = body(packed, jax.tree.map(itemgetter(0), (numbers, examples)))
        return unpack(packed), row[None]
    packed, rows = lax.scan(body, packed, (numbers, examples))
    return unpack(packed), rows


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """The pure functions of one kind of training, and their compiled form.

    One call of that, a dispatch, takes steps on a block: the batches of consecutive steps.
    """

    layout: Layout
    input_shape: tuple[int, ...]
    # Whether a dispatch always runs a whole block, and discards the steps that were not asked for.
    # With a count that varies, a GPU would wait for the host at each step.
    runs_whole_blocks: bool
    eval_batch_size: int | None = dataclasses.field(default=None, kw_only=True)

    def initial_variables(self, key: jax.Array) -> Variables:
        raise NotImplementedError

    def create_state(self, variables: Variables) -> TrainState:
        raise NotImplementedError

    def preprocess(self, step: jax.Array, hyper: Hyperparameters, batch: Batch) -> Any:
        """Make this device's share of a batch ready for `train_step`."""
        raise NotImplementedError

    def train_step(
        self, state: TrainState, hyper: Hyperparameters, examples: Any
    ) -> tuple[TrainState, Metrics]:
        raise NotImplementedError

    @functools.cached_property
    def variable_shapes(self) -> Variables:
        return jax.eval_shape(self.initial_variables, jax.random.key(0))

    @functools.cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(self.create_state, self.variable_shapes)

    def _train_on_block(
        self, state: TrainState, hyper: Hyperparameters, stop: jax.Array, block: Batch
    ) -> tuple[TrainState, Metrics]:
        """Take steps until `stop`. The metrics have an entry for each place in the block."""
        length = self.layout.block_steps
        place = state.step % hyper.steps_per_epoch % length
        first_step = state.step - place

        def examples_at(i: Any) -> Any:
            return self.preprocess(first_step + i, hyper, jax.tree.map(itemgetter(i), block))

        train_step = jax.jit(self.train_step)  # so that it is traced only once
        _, metric_shapes = train_step.eval_shape(state, hyper, jax.eval_shape(examples_at, 0))

        def step(state: TrainState, examples: Any) -> tuple[TrainState, jax.Array]:
            state, metrics = train_step(state, hyper, examples)
            return state, jnp.stack(jax.tree.leaves(metrics))

        if self.runs_whole_blocks:
            # Augmenting the whole block at once launches fewer kernels.
            examples = jax.vmap(examples_at)(jnp.arange(length))
            state, rows = _whole_block(step, state, first_step + jnp.arange(length), examples, stop)
        else:

            def body(i: jax.Array, carry: tuple[TrainState, jax.Array]) -> Any:
                state, row = step(carry[0], examples_at(i))
                return state, carry[1].at[i].set(row)

            blank = jnp.zeros((length, len(jax.tree.leaves(metric_shapes))))
            state, rows = lax.fori_loop(place, stop - first_step, body, (state, blank))
        return state, jax.tree.unflatten(jax.tree.structure(metric_shapes), rows.T)

    def train_on_blocks(
        self, states: list[TrainState], settings: list[Any], blocks: list[Batch]
    ) -> Any:
        runs: list[Any] = [
            (state, *own, block) for state, own, block in zip(states, settings, blocks, strict=True)
        ]
        if len(runs) == 1:
            return [self._train_on_block(*runs[0])]
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *runs)
        results = jax.vmap(self._train_on_block)(*stacked)
        return [jax.tree.map(itemgetter(i), results) for i in range(len(runs))]

    @functools.cached_property
    def train_steps(self) -> Any:
        """`(states, [(hyperparameters, stop), ...], blocks) -> [(state, metrics), ...]`

        Each list has an entry for each run, and several runs are vectorised into one program. A
        result does not depend on where the dispatches begin and end.
        """
        return devices.data_parallel(self.train_on_blocks, donate_first=True)


@dataclasses.dataclass(frozen=True, eq=False)
class SupervisedLearner(Learner):
    """Training a classifier on labelled images, by gradient descent."""

    network: Classifier
    loss: Loss
    optimizer: MakeOptimizer
    schedule: Callable[[Hyperparameters], optax.Schedule]
    constrain: Callable[[Any], Any]  # the parameters, after each update
    augmentation: Augmentation
    mixing: Mixing
    dtype: jnp.dtype
    ema_decay: float = 0.0
    log_gradient_norms: bool = False

    def initial_variables(self, key: jax.Array) -> Variables:
        return self.network.initial_variables(key, jnp.zeros((1, *self.input_shape)))

    def create_state(self, variables: Variables) -> TrainState:
        params, stats = variables["params"], variables.get("batch_stats", {})
        opt_state = self.optimizer(optax.constant_schedule(0.0)).init(params)
        ema = {"params": params, "batch_stats": stats} if self.ema_decay else {}
        return TrainState(jnp.zeros((), jnp.int32), params, stats, opt_state, ema)

    def preprocess(self, step: jax.Array, hyper: Hyperparameters, batch: Batch) -> Any:
        """Return this device's augmented images, their targets and their dropout keys."""
        step_key = jax.random.fold_in(hyper.key, step)
        positions = jnp.asarray(self.layout.positions)[lax.axis_index(devices.AXIS)].ravel()
        keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(step_key, i)))(positions)
        images = self.augmentation(
            keys[:, 0],
            batch.inputs.reshape(-1, *self.input_shape),
            lambda images: scale(images, hyper.scaling),
            step // hyper.steps_per_epoch,
        )
        targets = jax.nn.one_hot(batch.labels.ravel(), self.network.classes)
        if self.mixing:  # it sees the whole batch, so the devices do not change what it does
            whole = self._whole_batch(images), self._whole_batch(targets)
            mixed = self.mixing(jax.random.fold_in(step_key, _MIXING_KEY), *whole)
            images, targets = (array[positions] for array in mixed)
        examples = images.astype(self.dtype), targets, keys[:, 1]
        micro_batches = self.layout.micro_batches
        return jax.tree.map(
            lambda array: array.reshape(micro_batches, -1, *array.shape[1:]), examples
        )

    def train_step(
        self, state: TrainState, hyper: Hyperparameters, examples: Any
    ) -> tuple[TrainState, Metrics]:
        def loss_fn(params: Any, images: jax.Array, targets: jax.Array, keys: jax.Array) -> Any:
            variables = {"params": params, "batch_stats": state.batch_stats}
            logits, stats = self._forward(variables, images, keys, unroll=True)
            # A leaf's head may be wider than its classes. The spare outputs have a weight of 0.
            logits = jnp.where(hyper.class_weights > 0, logits, MASKED_LOGIT)
            weights = jnp.sum(targets * hyper.class_weights, axis=-1)
            loss = jnp.sum(self.loss(logits, targets) * weights)
            correct = jnp.sum(targets * jax.nn.one_hot(logits.argmax(-1), logits.shape[-1]))
            return loss / self.layout.batch_size, (stats, {"loss": loss, "accuracy": correct})

        grad_fn = jax.grad(loss_fn, has_aux=True)
        grads, (stats, sums) = self._sum_over_batch(
            lambda *micro_batch: grad_fn(state.params, *micro_batch), examples
        )
        shares = self.layout.micro_batches * self.layout.devices
        stats = jax.tree.map(lambda total: total / shares, stats)

        schedule = self.schedule(hyper)
        updates, opt_state = self.optimizer(schedule).update(grads, state.opt_state, state.params)
        params = self.constrain(optax.apply_updates(state.params, updates))

        ema = state.ema
        if self.ema_decay:  # it starts short, so that the first random weights are soon forgotten
            decay = jnp.minimum(self.ema_decay, (1 + state.step) / (10 + state.step))
            ema = optax.incremental_update({"params": params, "batch_stats": stats}, ema, 1 - decay)

        values = {"learning_rate": schedule(state.step)}
        if self.log_gradient_norms:
            for path, grad in traverse_util.flatten_dict(stacks.unstack(grads)).items():
                if path[-1] == "kernel":
                    values["/".join(("gradient_norm", *path[:-1]))] = optax.tree.norm(grad)
        return TrainState(state.step + 1, params, stats, opt_state, ema), Metrics(sums, values)

    @property
    def normalises_batches(self) -> bool:
        has_norms = bool(self.variable_shapes.get("batch_stats"))
        return has_norms and not self.network.backbone.fixed_statistics

    @property
    def _axis(self) -> str | None:
        """With one device there is none, since XLA would copy every array to sum over it."""
        return devices.AXIS if self.layout.devices > 1 else None

    def _forward(
        self, variables: Variables, images: jax.Array, keys: jax.Array, *, unroll: bool
    ) -> tuple[Any, Any]:
        logits, updated = self.network.with_backbone(axis_name=self._axis, unroll=unroll).apply(
            variables,
            images,
            train=True,
            keys=keys,
            rngs={"dropout": jax.random.fold_in(keys[0], _DROPOUT_KEY)},  # for stock layers
            mutable=["batch_stats"],
        )
        return logits, updated["batch_stats"]

    def _whole_batch(self, share: jax.Array) -> jax.Array:
        """Gather every device's share of a batch, in the batch's own order."""
        if not self._axis:
            return share
        return lax.all_gather(share, self._axis, tiled=True)[self.layout.positions.argsort(None)]

    def _sum_over_batch(self, function: Callable[..., Any], examples: Any) -> Any:
        """Add up `function(*micro_batch)` over the micro-batches and the devices."""

        def result(index: Any) -> Any:
            return function(*(array[index] for array in examples))

        avoids_loops = self.network.backbone.stock_layers and devices.on_cpu()
        if self.layout.micro_batches == 1 or avoids_loops:
            total = result(0)
            for index in range(1, self.layout.micro_batches):
                # Each waits for the one before it, or they would all be in memory at once.
                total, examples = lax.optimization_barrier((total, examples))
                total = optax.tree.add(total, result(index))
        else:
            total = lax.fori_loop(
                0,
                self.layout.micro_batches,
                lambda index, total: optax.tree.add(total, result(index)),
                optax.tree.zeros_like(jax.eval_shape(result, 0)),
            )
        return lax.psum(total, self._axis) if self._axis else total

    @functools.cached_property
    def measure_statistics(self) -> Any:
        """`(variables, scaling, images) -> batch_stats` of that one batch, with no average."""

        def measure(variables: Variables, scaling: Scaling, images: jax.Array) -> Any:
            keys = jax.random.split(jax.random.key(0), len(images))
            with nn.intercept_methods(with_batch_statistics):
                images = scale(images, scaling).astype(self.dtype)
                return self._forward(variables, images, keys, unroll=False)[1]

        return devices.data_parallel(measure)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.network.clone(views=1), self.eval_batch_size)
