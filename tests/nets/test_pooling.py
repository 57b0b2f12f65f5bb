import flax.linen as nn
import jax
import numpy as np
import pytest

from rootleaf.nets.pooling import OverlappingPool

KEYS = jax.random.split(jax.random.key(0), 4000)


def pool(x, stochastic, *, train=True, padding=0, keys=KEYS):
    layer = OverlappingPool(stochastic, padding)
    return layer.apply({}, x, train=train, keys=keys[: len(x)])


@pytest.mark.parametrize(("side", "padding"), [(7, 0), (8, 0), (7, 1), (6, 1), (1, 1)])
def test_max_pooling_has_the_stock_values_and_gradients(side, padding):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 1, (2, side, side, 3)).astype(np.float32)

    @jax.jit
    def both(x):
        edges = ((padding, padding),) * 2
        stock, pull_stock = jax.vjp(lambda x: nn.max_pool(x, (3, 3), (2, 2), edges), x)
        ours, pull = jax.vjp(lambda x: pool(x, False, padding=padding), x)
        scored = pool(x, False, padding=padding, train=False)
        return (ours, scored, *pull(ours)), (stock, stock, *pull_stock(stock))

    for ours, stock in zip(*both(x), strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-6)


def test_a_member_is_drawn_in_proportion_and_alone_gets_the_gradient():
    x = np.zeros((4000, 3, 3, 1), np.float32)
    x[:, 0, 1], x[:, 2, 0] = 1, 3
    y, pull = jax.vjp(jax.jit(lambda x: pool(x, True)), x)
    assert set(y.ravel().tolist()) == {1, 3}
    assert np.mean(y == 3) == pytest.approx(0.75, abs=0.02)
    np.testing.assert_array_equal(pull(np.ones_like(y))[0], x == y)
    assert pool(x[:1], True, train=False).item() == 2.5


def test_overlapping_windows_and_channels_draw_independently():
    x = np.zeros((4000, 3, 5, 2), np.float32)
    x[:, 0, 2], x[:, 1, 2] = 1.0, 1.001  # in both windows
    draws = np.asarray(jax.jit(lambda x: pool(x, True))(x)).reshape(4000, 4) > 1
    np.testing.assert_allclose(np.corrcoef(draws.T), np.eye(4), atol=0.06)


@pytest.mark.parametrize("train", [True, False])
def test_an_empty_window_gives_zero_and_a_finite_gradient(train):
    x = np.zeros((1, 3, 3, 1), np.float32)
    y, grad = jax.jit(jax.value_and_grad(lambda x: pool(x, True, train=train, padding=1).sum()))(x)
    assert y == 0
    assert np.isfinite(grad).all()
