import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees, metrics

import rootleaf
from rootleaf.configs import hierarchy_10k
from rootleaf.methods.crbm.crbm import Crbm, Descent, Penalties, Weights, draw_hidden
from rootleaf.methods.crbm.stack import hand_over
from rootleaf.nets.cdbn import hidden_probabilities
from rootleaf.nets.classifier import FROZEN, FirstLayer

# Binary 3x3 images, two 2x2 filters, one block for each: 512 x 25 states.
TINY = Crbm(FirstLayer((), 2, size=2, padding=0), gaussian=False)
IMAGES = np.array(list(itertools.product([0.0, 1.0], repeat=9))).reshape(512, 3, 3, 1)
BLOCKS = np.eye(5)[:, :4].reshape(5, 2, 2)
HIDDEN = np.array([np.stack(pair, -1) for pair in itertools.product(BLOCKS, repeat=2)])
DATA = [7, 56, 448, 73]  # bars
NO_PENALTIES = Penalties(0, 0, 0)

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # for JAX 0.7


@pytest.fixture(autouse=True)
def double_precision():
    with enable_x64():
        yield


def random_weights():
    rng = np.random.default_rng(0)
    return Weights(rng.normal(size=(2, 2, 1, 2)), rng.normal(size=2), rng.normal(size=1))


def log_joint(weights):
    """log P(v, h) of every state, from the energy alone."""
    patches = np.lib.stride_tricks.sliding_window_view(IMAGES[..., 0], (2, 2), (1, 2))
    inputs = jnp.einsum("vyxij,ijk->vyxk", patches, weights.kernel[:, :, 0]) + weights.bias
    score = jnp.einsum("vyxk,hyxk->vh", inputs, HIDDEN)
    score += weights.visible_bias * IMAGES.sum((1, 2, 3))[:, None]
    return score - jax.nn.logsumexp(score)


@jax.jit
def log_likelihood(weights):
    return jax.nn.logsumexp(log_joint(weights), 1)[np.array(DATA)].mean()


def test_conditionals_match_enumeration():
    weights = random_weights()
    joint = np.exp(jax.jit(log_joint)(weights))
    hidden = np.einsum("vh,hyxk->vyxk", joint / joint.sum(1, keepdims=True), HIDDEN)
    ours = jax.jit(TINY.hidden_given)(weights, IMAGES)
    np.testing.assert_allclose(ours[:, 0, :, 0], hidden, atol=1e-13)
    np.testing.assert_allclose(
        TINY.pooled(weights, IMAGES)[:, 0, 0], hidden.sum((1, 2)), atol=1e-13
    )
    visible = np.einsum("vh,vyxc->hyxc", joint / joint.sum(0), IMAGES)
    ours = jax.jit(TINY.visible_given)(weights, HIDDEN[:, None, :, None], IMAGES[:25])
    np.testing.assert_allclose(ours, visible, atol=1e-13)


def test_the_difference_of_statistics_is_the_likelihoods_gradient():
    @jax.jit
    def difference(weights):
        def of(image):
            return TINY.statistics(weights, image[None], TINY.hidden_given(weights, image[None]))

        shares = np.isin(np.arange(512), DATA) / len(DATA) - jnp.exp(log_joint(weights)).sum(1)
        return jax.tree.map(lambda each: jnp.tensordot(shares, each, 1), jax.vmap(of)(IMAGES))

    exact = jax.grad(log_likelihood)(random_weights())
    per_position = Weights(exact.kernel / 4, exact.bias / 4, exact.visible_bias / 9)
    assert_trees(difference(random_weights()), per_position, atol=1e-13)


def test_training_raises_the_exact_likelihood():
    start = TINY.create_state(TINY.initial_weights(jax.random.key(0), 1), 0.1)

    def body(i, state):
        return TINY.step(state, jax.random.key(i), IMAGES[DATA * 8], 0.5, NO_PENALTIES)[0]

    trained = jax.lax.fori_loop(0, 1000, body, start)
    by_pixel_frequency_alone = 3 * np.log(1 / 3) + 6 * np.log(2 / 3)
    assert log_likelihood(start.params) < by_pixel_frequency_alone
    assert log_likelihood(trained.params) > by_pixel_frequency_alone + 0.5


@pytest.mark.parametrize(("side", "size", "stride"), [(13, 7, 2), (12, 3, 1), (9, 3, 1)])
def test_the_down_pass_is_the_transpose_of_the_up_pass(side, size, stride):
    crbm, rng = Crbm(FirstLayer((), 4, size, stride), gaussian=True), np.random.default_rng(0)
    weights = Weights(rng.normal(size=(size, size, 3, 4)), np.zeros(4), np.zeros(3))
    v = rng.normal(size=(2, side, side, 3))
    up = crbm.correlate(v, weights.kernel)
    kept = up.shape[1] // 2
    h = rng.normal(size=(2, kept, 2, kept, 2, 4))
    down = jax.jit(crbm.visible_given)(weights, h, v)
    assert np.vdot(up[:, : 2 * kept, : 2 * kept], h) == pytest.approx(np.vdot(v, down), rel=1e-10)


def test_at_most_one_unit_of_a_block_is_drawn_at_its_probability():
    probabilities = np.broadcast_to(
        np.reshape([0.1, 0.2, 0, 0.4], (2, 1, 2, 1)), (9999, 1, 2, 1, 2, 1)
    )
    drawn = jax.jit(draw_hidden)(jax.random.key(0), probabilities)
    assert drawn.sum((2, 4)).max() == 1
    np.testing.assert_allclose(drawn.mean(0), probabilities[0], atol=0.015)


def test_extreme_inputs_stay_finite():
    inputs = np.float32([[100, -100, 100, 0], [-100] * 4]).reshape(2, 2, 2, 1)
    expected = [[0.5, 0, 0.5, 0], [0] * 4]
    np.testing.assert_allclose(hidden_probabilities(inputs).reshape(2, 4), expected, atol=1e-6)


@pytest.mark.parametrize(("gain", "guarded"), [(30.0, True), (0.01, False)])
def test_the_variance_guard_cuts_the_rate_and_keeps_the_weights(gain, guarded):
    crbm, weights = Crbm(TINY.layer, gaussian=True), random_weights()
    weights = weights._replace(kernel=gain * weights.kernel)
    moving = Descent(jax.tree.map(np.ones_like, weights), 0.1)
    state = crbm.create_state(weights, 0.1)._replace(opt_state=moving)
    new, diagnostics = jax.jit(crbm.step)(state, jax.random.key(0), IMAGES[::9], 0.9, NO_PENALTIES)
    assert (diagnostics.variance_ratio > 2) == guarded
    assert new.opt_state.learning_rate == pytest.approx(0.09 if guarded else 0.1)
    assert (new.opt_state.velocity.kernel == 0).all() == guarded
    assert (new.opt_state.velocity.bias == 0).all() == guarded
    assert (new.params.kernel == weights.kernel).all() == guarded


def test_relus_get_centred_maps_with_hes_gain_but_a_frozen_stack_is_unchanged():
    weights, images = random_weights(), IMAGES[DATA]
    layers = [TINY.layer._replace(path=path) for path in [("conv1",), (FROZEN, "conv1")]]
    given = hand_over(layers, [weights, weights], images)["params"]["backbone"]
    response = TINY.correlate(images, given["conv1"]["kernel"]) + given["conv1"]["bias"]
    np.testing.assert_allclose(response.mean((0, 1, 2)), 0, atol=1e-12)
    assert np.mean(response**2) == pytest.approx(2 * np.mean(images**2))
    assert np.ptp(given["conv1"]["kernel"] / weights.kernel) < 1e-12
    assert_trees(given[FROZEN]["conv1"], {"kernel": weights.kernel, "bias": weights.bias})


@pytest.mark.parametrize("targets", ["", "all"])
def test_a_leaf_starts_at_the_loss_of_a_guess(photos, tmp_path, targets):
    config = hierarchy_10k.get_config()
    config.hierarchy.kind, config.model = "flat", config.leaves.model
    config.model.update(width=8, dense_widths=(32, 32))
    config.update(image_size=33, batch_size=8, epochs=1, report=False)
    config.optimizer.learning_rate = 1e-9
    config.pretrain.update(targets=targets, epochs=100)
    with enable_x64(False):
        rootleaf.train(config, photos, tmp_path)
    classes = len(rootleaf.load(tmp_path).classes)
    assert metrics(tmp_path)[-1]["train_loss"] == pytest.approx(np.log(classes), abs=0.3)
