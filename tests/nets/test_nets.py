import functools
import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees, recipe

from rootleaf import nets
from rootleaf.nets import initializers
from rootleaf.nets.batch_norm import BatchNorm
from rootleaf.nets.cpu import convolution, winograd
from rootleaf.nets.layers import Conv, Dropout, average_pool_to, max_pool
from rootleaf.nets.vgg import Group
from rootleaf.runtime import devices
from rootleaf.settings.networks import shapes_of

KEY = jax.random.key(0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def size(tree):
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("name", "classes", "parameters", "statistics", "feature_map"),
    [
        ("simple_cnn", 10, 1_147_466, 0, (4, 4, 128)),
        ("simple_cnn_table2", 10, 2_721_354, 0, (4, 4, 128)),
        ("resnet20_plain", 10, 271_690, 0, (8, 8, 64)),
        ("resnet20", 10, 273_066, 1_376, (8, 8, 64)),
        ("resnet56", 10, 857_706, 4_064, (8, 8, 64)),
        ("resnet110", 10, 1_734_666, 8_096, (8, 8, 64)),
        ("resnet164", 10, 2_611_626, 12_128, (8, 8, 64)),
        ("resvgg16", 6, 21_606_982, 0, (7, 7, 512)),
        ("resvgg16_flowers", 5, 21_606_853, 0, (7, 7, 512)),
        ("resvgg16_pets", 2, 21_606_466, 0, (7, 7, 512)),
        ("vgg16", 6, 21_171_142, 0, (7, 7, 512)),
        ("resnet50", 6, 23_546_886, 53_120, (7, 7, 2048)),
    ],
)
def test_counts_and_shapes(name, classes, parameters, statistics, feature_map):
    config = recipe(name)
    network = nets.build(config.model, classes)
    x = jax.ShapeDtypeStruct((2, config.image_size, config.image_size, 3), jnp.bfloat16)
    variables = jax.eval_shape(network.initial_variables, KEY, x)
    logits = jax.eval_shape(functools.partial(network.apply, train=False), variables, x)
    features = functools.partial(network.apply, train=False, method="features")
    outputs = jax.eval_shape(features, variables, x)
    assert size(variables["params"]) == parameters
    assert size(variables.get("batch_stats")) == statistics
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("float32")}
    assert (logits.shape, logits.dtype) == ((2, classes), jnp.float32)
    assert outputs.feature_map.shape[1:] == feature_map
    assert outputs.feature_map.dtype == jnp.bfloat16


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal"])
def test_initialisers_are_jaxs(name):
    ours, stock = getattr(initializers, name), getattr(nn.initializers, name)()
    np.testing.assert_allclose(ours(KEY, (3, 4, 8)), stock(KEY, (3, 4, 8)), atol=1e-6)


def test_rematerialising_keeps_the_variables():
    network = nets.build(recipe().model, 3)
    assert shapes_of(network.with_backbone(remat=True), (8, 8, 3)) == shapes_of(network, (8, 8, 3))


@pytest.mark.parametrize(
    ("shape", "features", "taps", "stride", "padding"),
    [
        ((2, 8, 8, 3), 4, 3, 1, None),
        ((2, 8, 7, 3), 4, 3, 2, None),
        ((2, 8, 9, 3), 4, 3, 2, 1),
        ((2, 12, 11, 3), 4, 7, 2, 3),
        ((2, 8, 8, 3), 4, 3, 2, 0),
        ((2, 7, 8, 3), 4, 1, 2, None),
        ((2, 2, 2, 3), 4, 3, 1, None),
        ((2, 4, 3, 3), 4, 3, 2, 1),
        ((2, 13, 13, 3), 4, 7, 2, 1),
        ((2, 9, 9, 3), 4, 5, 3, 0),
        ((16, 32, 32, 16), 16, 3, 1, None),  # sliding, or shifted copies
        ((8, 16, 16, 64), 64, 1, 1, None),
        ((1, 110, 127, 128), 128, 3, 1, None),  # Winograd, in several strips
        ((102, 15, 16, 32), 40, 3, 1, 1),  # Winograd's gradient, several images to a strip
    ],
)
@pytest.mark.parametrize("instructions", ["avx2", "avx512"])
def test_conv_matches_flax_in_values_and_gradients(
    shape, features, taps, stride, padding, instructions, monkeypatch
):
    monkeypatch.setattr(devices, "onednn_instructions", lambda: instructions)
    convolution._backward.clear_cache()
    x = normal(0, *shape)
    params = {"kernel": normal(1, taps, taps, shape[-1], features), "bias": normal(2, features)}
    assert taps != 3 or winograd.suits(x, params["kernel"], 32) == (shape[-1] >= 32)
    stock = nn.Conv(features, (taps, taps), stride, "SAME" if padding is None else padding)
    assert_same_layer(Conv(features, taps, stride, padding), stock, {"params": params}, x)


@pytest.mark.parametrize("frozen", [False, True])
def test_batch_norm_matches_flax(frozen):
    variables = {
        "params": {"scale": normal(1, 5), "bias": normal(2, 5)},
        "batch_stats": {"mean": normal(3, 5), "var": normal(4, 5) ** 2},
    }
    layers = (kind(frozen, momentum=0.9, epsilon=1e-3) for kind in (BatchNorm, nn.BatchNorm))
    assert_same_layer(*layers, variables, 3 + normal(0, 4, 6, 6, 5))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_bias_that_batch_norm_takes_over_gives_what_adding_it_would(frozen):
    class Pair(nn.Module):
        is_ours: bool

        @nn.compact
        def __call__(self, x):
            if self.is_ours:
                return Conv(5, name="conv")(x, BatchNorm(frozen, 0.9, 1e-3, name="norm"))
            x = nn.Conv(5, (3, 3), name="conv")(x)
            return nn.BatchNorm(frozen, momentum=0.9, epsilon=1e-3, name="norm")(x)

    x, seeds = normal(0, 4, 6, 6, 2), itertools.count(1)
    shapes = jax.eval_shape(Pair(True).init, KEY, x)
    variables = jax.tree.map(lambda like: normal(next(seeds), *like.shape) ** 2, shapes)
    assert_same_layer(Pair(True), Pair(False), variables, x)


def assert_same_layer(ours, stock, variables, x):
    def results(layer, params, x):
        def apply(params, x):
            return layer.apply(variables | {"params": params}, x, mutable=["batch_stats"])

        y, pull, statistics = jax.vjp(apply, params, x, has_aux=True)
        return y, statistics, pull(jnp.sin(jnp.arange(y.size) % 1009.0).reshape(y.shape))

    as_in_training = {"compiler_options": devices.cpu_options()}
    actual = jax.jit(functools.partial(results, ours), **as_in_training)(variables["params"], x)
    expected = jax.jit(functools.partial(results, stock))(variables["params"], x)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * max(np.abs(b).max(), 0.1))


def test_max_pool_matches_flax_on_odd_sizes():
    def results(pool):
        y, pull = jax.vjp(pool, normal(0, 2, 7, 6, 3))
        return y, pull(normal(1, *y.shape))

    assert_trees(results(max_pool), results(lambda x: nn.max_pool(x, (2, 2), (2, 2))))


def test_adaptive_average_pool_overlaps_as_pytorch_does():
    x = jnp.broadcast_to(jnp.arange(5.0)[:, None, None], (1, 5, 5, 1))
    np.testing.assert_allclose(average_pool_to(x, 7)[0, :, 0, 0], [0, 0.5, 1.5, 2, 2.5, 3.5, 4])


def test_dropout_masks_differ_by_image_layer_and_key_and_repeat_otherwise():
    class Two(nn.Module):
        @nn.compact
        def __call__(self, x, keys):
            return [Dropout(0.2, name=name)(x, train=True, keys=keys) for name in "ab"]

    keys, x = jax.random.split(KEY, 4), jnp.ones((2, 5000))
    a, b = Two().apply({}, x, keys[:2])
    other, _ = Two().apply({}, x, keys[2:])
    assert len({mask.tobytes() for mask in np.concatenate([a, b, other])}) == 6
    assert set(np.unique(a)) == {0, 1.25}
    assert np.mean(a == 0) == pytest.approx(0.2, abs=0.02)
    np.testing.assert_array_equal(Two().apply({}, x[:1], keys[1:2])[0][0], a[1])


def test_batch_norm_moves_one_percent_and_is_frozen_in_evaluation():
    network = nets.build(recipe().model, 3)
    x = normal(0, 4, 8, 8, 3) + 1
    variables = jax.jit(lambda: network.initial_variables(KEY, x))()
    rngs = {"dropout": KEY}
    _, new = jax.jit(
        lambda: network.apply(
            variables, x, train=True, rngs=rngs, mutable=["params", "batch_stats"]
        )
    )()
    stem = Conv(8).apply({"params": variables["params"]["backbone"]["stem"]}, x)
    moved = new["batch_stats"]["backbone"]["stem_norm"]
    np.testing.assert_allclose(moved["mean"], 0.01 * stem.mean((0, 1, 2)), atol=1e-6)
    np.testing.assert_allclose(moved["var"], 0.99 + 0.01 * stem.var((0, 1, 2)), atol=1e-5)

    evaluate = jax.jit(lambda x: network.apply(new, x, train=False)[0])
    np.testing.assert_allclose(evaluate(x), evaluate(np.concatenate([x[:1], 9 * x[1:]])), atol=1e-6)


def test_a_vgg_group_without_its_convolutions_is_its_pooled_projection():
    group, x = Group(4, 2, shortcut=True), normal(0, 2, 6, 6, 3)
    params = group.init(KEY, x)["params"]
    shortcut = params["shortcut"]
    params = jax.tree.map(jnp.zeros_like, params) | {"shortcut": shortcut}
    expected = nn.max_pool(nn.relu(x @ shortcut["kernel"][0, 0]), (2, 2), (2, 2))
    assert expected.any()
    np.testing.assert_allclose(group.apply({"params": params}, x), expected, atol=1e-6)
