"""The translation of stock Flax layers and JAX functions, each against JAX itself."""

import flax.linen as nn
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from rootleaf import UserError
from rootleaf.inference.onnx_graph import to_onnx

IMAGE = 7, 6, 4  # unequal, so that swapped axes show


def trace(function, shape=IMAGE, constraints=()):
    (batch,) = jax.export.symbolic_shape("batch", constraints=constraints)
    return jax.make_jaxpr(function)(jax.ShapeDtypeStruct((batch, *shape), np.float32))


def assert_translates(function, shape=IMAGE, constraints=()):
    graph = to_onnx(trace(function, shape, constraints), "x", "y")
    onnx.checker.check_model(graph, full_check=True)
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    for batch in (1, 3):
        x = 3 * np.random.default_rng(batch).standard_normal((batch, *shape), np.float32)
        (actual,), expected = session.run(None, {"x": x}), np.asarray(jax.jit(function)(x))
        assert np.ptp(expected) > 0
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, equal_nan=False, strict=True)


def with_random_weights(layer, shape=IMAGE):
    """Biases of zero and scales of one would hide mistakes."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        low = 0.1 if path[-1].key == "var" else -0.5
        return rng.uniform(low, 0.5, leaf.shape).astype(np.float32)

    shapes = jax.eval_shape(layer.init, jax.random.key(0), np.zeros((1, *shape), np.float32))
    variables = jax.tree.map_with_path(draw, shapes)
    return lambda x: layer.apply(variables, x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.Conv(4, (3, 3))(x)), x.mean()


class ScannedBlocks(nn.Module):
    @nn.compact
    def __call__(self, x):
        rules = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, means = nn.scan(nn.remat(Block), length=3, **rules)()(x, None)
        return x + means @ jnp.arange(3.0)


class VisionTransformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(8, (2, 2), 2)(x).reshape(x.shape[0], -1, 8)
        token = self.param("token", nn.initializers.zeros, (1, 1, 8))
        x = jnp.concatenate([jnp.tile(token, (x.shape[0], 1, 1)), x], axis=1)
        x += nn.Embed(13, 8)(jnp.arange(13))
        mask = np.tri(13, dtype=bool)[None, None]
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        return nn.Dropout(0.5, deterministic=True)(x)[:, 0]


LAYERS = {
    "strided": nn.Conv(5, (3, 2), (2, 1)),
    "valid": nn.Conv(5, (3, 3), padding="VALID", use_bias=False),
    "uneven padding": nn.Conv(5, (3, 3), padding=((0, 2), (3, 1))),
    "negative padding": nn.Conv(5, (3, 3), padding=((-1, 2), (1, -2))),
    "circular": nn.Conv(5, (3, 3), padding="CIRCULAR"),
    "grouped": nn.Conv(6, (3, 3), feature_group_count=2),
    "depthwise": nn.Conv(8, (3, 3), feature_group_count=4),
    "dilated": nn.Conv(5, (3, 2), kernel_dilation=(2, 3)),
    "input dilated": nn.Conv(6, (3, 3), 2, 1, input_dilation=(3, 2), feature_group_count=2),
    "1-D causal": nn.Conv(5, (3,), padding="CAUSAL", kernel_dilation=2),
    "local": nn.ConvLocal(3, (2, 2)),
    "transposed": nn.ConvTranspose(5, (3, 4), (2, 3)),
    "transposed kernel": nn.ConvTranspose(5, (2, 3), (2, 2), "VALID", transpose_kernel=True),
    "dense": nn.Dense(5),
    "dense general": nn.DenseGeneral((2, 3), axis=(1, 3)),
    "einsum": nn.Einsum((6, 4, 5), "bhwc,wcd->bdwh"),
    "batch norm": nn.BatchNorm(use_running_average=True),
    "layer norm": nn.LayerNorm(),
    "group norm": nn.GroupNorm(2),
    "instance norm": nn.InstanceNorm(),
    "rms norm": nn.RMSNorm(),
    "prelu": nn.PReLU(),
    "attention": nn.MultiHeadDotProductAttention(2),
    "scan and remat": ScannedBlocks(),
    "transformer": VisionTransformer(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert_translates(with_random_weights(LAYERS[name]))


def test_a_convolution_in_three_dimensions():
    shape = 3, *IMAGE
    assert_translates(with_random_weights(nn.Conv(2, (2, 3, 3), (1, 2, 1)), shape), shape)


def test_reflected_padding():
    layer = nn.Conv(5, (3, 3), padding="REFLECT")
    assert_translates(with_random_weights(layer), constraints=["batch >= 2"])  # as export traces


def test_activations():
    names = "celu elu gelu hard_sigmoid hard_swish hard_tanh leaky_relu log_sigmoid log_softmax"
    names += " mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus standardize"
    functions = [getattr(jax.nn, name) for name in names.split()]
    functions += [lambda x: nn.gelu(x, approximate=False), nn.tanh, nn.glu]
    assert_translates(lambda x: jnp.concatenate([f(x) for f in functions], axis=-1))


def arithmetic(x):
    whole = (4 * x).astype(jnp.int32)
    results = [jnp.sin(x), jnp.cos(x), jnp.arctan(x), jnp.sinh(x), jnp.cosh(x), jnp.tan(x / 20)]
    results += [jnp.ceil(x), jnp.round(x), jnp.sign(x), jnp.exp2(x), x % 2, abs(x) ** 1.5, x**-3]
    results += [whole // 3, whole % 3, whole**2, lax.clamp(-1.0, x, 2.0), lax.erf(x)]
    results += [(x > 0) ^ (x <= 1), ~(x > 0) | (x >= 2), jnp.where(x > 0, x > 2, x < -1)]
    return jnp.stack(results, axis=1)


def sharded(x):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return lax.with_sharding_constraint(x, sharding)


def scanned_backwards(x):
    def step(carry, row):
        a, b = carry
        return (b + x[:, 0], a * 0.5 + row), (a - row, row)

    (a, b), (ys, rows) = lax.scan(step, (x[:, 1], x[:, 2]), x.swapaxes(0, 1), reverse=True)
    return ys + 2 * rows + a - b


KERNEL = np.random.default_rng(0).standard_normal((5, 7, 2, 3), np.float32)
FUNCTIONS = {
    "arithmetic": arithmetic,
    "max pool": lambda x: nn.max_pool(x - 9, (3, 2), (2, 1), "SAME"),
    "max pool of zero padding": lambda x: nn.max_pool(
        jnp.pad(x - 9, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (2, 2)
    ),
    "padded pool after a convolution": lambda x: nn.max_pool(
        with_random_weights(nn.Conv(5, (3, 3)))(x), (3, 3), (2, 2), "SAME"
    ),
    "min pool": lambda x: nn.pooling.min_pool(x + 9, (2, 2), padding=((1, 0), (0, 1))),
    "average pool": lambda x: nn.avg_pool(x, (3, 3), (2, 2), ((2, 1), (0, 1))),
    "average of the inside": lambda x: nn.avg_pool(x, (3, 3), None, "SAME", False),
    "1-D pool": lambda x: nn.max_pool(x[:, 0], (2,), (2,)),
    "channel window": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 1, 3), (1,) * 4, "SAME"),
    "channels first": lambda x: lax.conv(x, KERNEL, (1, 2), "SAME"),
    "batched einsum": lambda x: jnp.einsum("bhwc,bhvc->hvbw", x, x[:, :, :3]),
    "outer product": lambda x: jnp.einsum("bc,w->bcw", x[:, 0, 0], np.arange(3.0)),
    "jax's attention": lambda x: jax.nn.dot_product_attention(x, x, x, is_causal=True),
    "reductions": lambda x: x.var(1) + x.min(1) + (x / 3).prod(1) + x.argmax(1) - x.argmin(1),
    "norm": lambda x: jnp.linalg.norm(x, axis=-1) + jax.nn.logsumexp(x, -1),
    "cumulative sum": lambda x: lax.cumsum(x, 1, reverse=True),
    "split": lambda x: jnp.concatenate(jnp.split(x, [1, 3], axis=2)[::-1], axis=2),
    "unstack": lambda x: jnp.stack(jnp.unstack(x, axis=3)[::-1], axis=1),
    "a multiple of the batch": lambda x: x.reshape(4 * x.shape[0], -1),
    "an inferred multiple": lambda x: x.reshape(-1, 8),
    "sums of batches": lambda x: jnp.concatenate([x, x, jnp.ones((1, *IMAGE))]).reshape(-1, 2),
    "batch arithmetic": lambda x: (
        x * (x.shape[0] ** 2 % 4) + (x.shape[0] - 4) // 2 + jnp.arange(3 * x.shape[0]).sum()
    ),
    "reshape in another order": lambda x: lax.reshape(x, (x.shape[0], 168), (0, 3, 1, 2)),
    "tile": lambda x: jnp.tile(x, (2, 1, 3, 1)),
    "repeat": lambda x: jnp.repeat(x, 2, axis=1),
    "flip and roll": lambda x: jnp.roll(jnp.flip(x, (1, 3)), 2, axis=2),
    "strides": lambda x: x[:, ::2, 1:5:3, 1:],
    "backwards": lambda x: x[:, ::-1, -1, None],
    "index arrays": lambda x: x[:, np.array([[4], [0]]), 2:5, np.array([3, -1, 1])],
    "take": lambda x: jnp.take(x, np.array([9, 0, 2]), axis=2, mode="clip"),
    "dynamic slice": lambda x: lax.dynamic_slice_in_dim(x, x.shape[0] * 2, 3, axis=1),
    "pad": lambda x: lax.pad(x, 2.0, [(0, 0, 0), (1, -2, 2), (-1, 3, 0), (0, 0, 1)]),
    "nearest resize": lambda x: jax.image.resize(x, (x.shape[0], 9, 12, 4), "nearest"),
    "bilinear resize": lambda x: jax.image.resize(x, (x.shape[0], 9, 3, 4), "bilinear"),
    "sharding": sharded,
    "device_put": lambda x: x * jnp.subtract(*jax.device_put([np.arange(4.0), np.ones(4)])),
    "barrier": lambda x: jnp.subtract(*lax.optimization_barrier((x, x * x))),
    "scan": scanned_backwards,
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda i, y: y * 0.5 + i, x),
    "fixed condition": lambda x: lax.cond(True, jnp.sin, jnp.cos, x),
    "platform": lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert_translates(FUNCTIONS[name])


def dilated_pool(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID", None, (1, 2, 2, 1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "the operation `sort`"),
        (dilated_pool, "`reduce_window_sum` with window_dilation"),
        (lambda x: x.astype(jnp.bfloat16), "bfloat16 values"),
        (lambda x: x.astype(jnp.int32) & 3, "`and` with integers"),
        (lax.round, "`round` with halves"),
        (lambda x: x[:, x.argmax(0).max()[None]], "`gather` with indices that depend"),
        (lambda x: jnp.take(x, np.array([9]), axis=1), "`gather` with indices out of bounds"),
        (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "`cond` with a condition"),
        (lambda x: lax.map(jnp.sin, x), "`scan` with the variable sizes"),
        (lambda x: x + jax.random.normal(jax.random.key(0), IMAGE), "random"),
    ],
)
def test_what_is_lacking_is_named(function, message):
    with pytest.raises(UserError, match=message):
        to_onnx(trace(function), "x", "y")


def test_a_parameter_that_a_later_jax_adds_is_not_dropped():
    jaxpr = trace(lax.exp)
    jaxpr.eqns[0].params["base"] = 10
    with pytest.raises(UserError, match="`exp` with base=10"):
        to_onnx(jaxpr, "x", "y")
