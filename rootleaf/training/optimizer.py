"""Optimisers, weight decay and the max-norm constraint."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from rootleaf.errors import UserError, suggestion
from rootleaf.nets import stacks
from rootleaf.nets.classifier import is_frozen
from rootleaf.training.muon import muon
from rootleaf.training.packing import on_packed

MakeOptimizer = Callable[[optax.Schedule], optax.GradientTransformation]

_KERAS_EPSILON = 1e-7


def _kernels(params: Any, dense: bool = True) -> Any:
    """Mark the trained kernels, or only those of convolutions. Biases and scales have one axis."""

    def marked(path: Any, value: jax.Array) -> bool:
        return stacks.layer_ndim(path, value) >= (2 if dense else 4) and not is_frozen(path)

    return jax.tree.map_with_path(marked, params)


def _layer_by_layer(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Show an optimiser each block of a stack apart. Some, such as LAMB, take each layer's norm."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = inner.update(stacks.unstack(grads), state, stacks.unstack(params))
        return stacks.restack(updates, params), state

    return optax.GradientTransformation(lambda params: inner.init(stacks.unstack(params)), update)


def _optax_optimizers() -> dict[str, Any]:
    functions = inspect.getmembers(optax, inspect.isfunction)
    return {
        name: function
        for name, function in functions
        if "learning_rate" in inspect.signature(function).parameters and "scale_by" not in name
    }


def _decoupled_decay(decay: float, schedule: optax.Schedule) -> optax.GradientTransformation:
    """After the rate is applied, take `rate * decay` of each kernel away, as AdamW does."""

    def update(updates: Any, count: jax.Array, params: Any = None) -> tuple[Any, jax.Array]:
        shrink = optax.add_decayed_weights(-decay * schedule(count), _kernels)
        return shrink.update(updates, shrink.init(params), params)[0], count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), update)


def _from_optax(settings: ConfigDict, schedule: optax.Schedule) -> tuple[Any, bool]:
    """Return the optimiser that Optax has under this name, and whether it decays the kernels."""
    known = _optax_optimizers()
    if settings.name not in known:
        raise UserError(
            f"optimizer.name is {settings.name!r}, but must be muon, your own as MODULE:NAME, or "
            f"one of Optax's: {', '.join(known)}.{suggestion(settings.name, known)}"
        )
    accepted = inspect.signature(known[settings.name]).parameters
    options = {}
    if settings.momentum is not None:
        options = {name: settings.momentum for name in ("b1", "momentum") if name in accepted}
        if not options:
            raise UserError(f"optimizer.momentum is set, but {settings.name} has none.")
    decays = "weight_decay" in accepted and "mask" in accepted
    if decays:
        options["mask"] = _kernels
    if "weight_decay" in accepted and settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay if decays else 0.0
    return known[settings.name](learning_rate=schedule, **options), decays


def make_optimizer(
    settings: ConfigDict, custom: MakeOptimizer | None, schedule: optax.Schedule
) -> optax.GradientTransformation:
    """`custom` is the user's function, if that is what `settings.name` stands for."""
    if settings.name == "muon":
        return muon(settings, schedule)

    # The places in this chain are part of the checkpoint format.
    # The L2 gradient comes before Adam, as a penalty in the loss would. After it, this is AdamW.
    chain = [optax.add_decayed_weights(2 * settings.l2, lambda p: _kernels(p, settings.l2_dense))]
    decays = False
    if settings.name == "adam":
        chain.append(on_packed(optax.scale_by_adam(b1=settings.momentum, eps=_KERAS_EPSILON)))
        chain.append(optax.scale_by_learning_rate(schedule))
    elif settings.name == "sgd":
        chain += [on_packed(optax.trace(settings.momentum)), optax.scale_by_learning_rate(schedule)]
    elif custom:
        chain.append(_layer_by_layer(custom(schedule)))
    else:
        optimizer, decays = _from_optax(settings, schedule)
        chain.append(_layer_by_layer(optimizer))
    if settings.weight_decay and not decays:
        chain.append(_decoupled_decay(settings.weight_decay, schedule))

    def scaled(path: Any, update: jax.Array) -> jax.Array:
        if is_frozen(path):
            return jnp.zeros_like(update)
        return update * settings.backbone_rate_factor if path[0].key == "backbone" else update

    chain.append(optax.stateless(lambda updates, _: jax.tree.map_with_path(scaled, updates)))
    return optax.chain(*chain)


def constrain(max_norm: float, per_filter: bool, params: Any) -> Any:
    """Keras's MaxNorm on each convolution kernel. Its default norm is over the first axis alone."""

    def bound(kernel: jax.Array, applies: bool) -> jax.Array:
        if not (applies and max_norm):
            return kernel
        norm = jnp.sqrt(jnp.sum(kernel**2, (-4, -3, -2) if per_filter else -4, keepdims=True))
        return kernel * (jnp.minimum(norm, max_norm) / (norm + _KERAS_EPSILON))

    return jax.tree.map(bound, params, _kernels(params, dense=False))
