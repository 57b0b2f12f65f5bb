import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import recipe

from rootleaf.input_pipeline.batching import Layout
from rootleaf.training.optimizer import Pace, constrain, make_optimizer, make_schedule

PARAMS = {
    "backbone": {"kernel": jnp.full((3, 3, 2, 2), 5.0), "bias": jnp.full(2, 5.0)},
    "head": {"kernel": jnp.full((2, 2), 5.0)},
}


def filled(value):
    return {part: {k: v * 0 + value for k, v in layer.items()} for part, layer in PARAMS.items()}


def schedule_of(config, steps_per_epoch):
    pace = Pace(steps_per_epoch, config.epochs, config.optimizer.learning_rate)
    traced = jax.jit(lambda pace, step: make_schedule(config.schedule, pace)(step))
    return lambda step: traced(pace, step)


def updates(config, *gradients):
    optimizer = make_optimizer(config.optimizer, schedule_of(config, 10))
    state = optimizer.init(PARAMS)
    for value in gradients:
        update, state = optimizer.update(filled(value), state, PARAMS)
    return update


def test_resnet_rate_on_both_sides_of_every_breakpoint():
    steps = Layout(32).steps_for(50_000)
    assert steps == 1563
    schedule = schedule_of(recipe("resnet164"), steps)
    rates = [1e-3, 1e-4, 1e-5, 1e-6, 5e-7]
    for i, epoch in enumerate((80, 120, 160, 180)):
        assert schedule(epoch * steps - 1) == pytest.approx(rates[i], rel=1e-6)
        assert schedule(epoch * steps) == pytest.approx(rates[i + 1], rel=1e-6)


def test_constant_and_cosine_rates():
    constant = schedule_of(recipe("simple_cnn"), 1563)
    assert [constant(0), constant(78_149)] == pytest.approx([1e-3, 1e-3])
    cosine = schedule_of(recipe("finetune", epochs=10), 10)
    assert [cosine(0), cosine(50), cosine(100)] == pytest.approx([1e-4, 5e-4, 0], abs=1e-9)


def test_l2_adds_twice_its_factor_to_convolution_kernels_only():
    update = updates(recipe("resnet20", optimizer={"name": "sgd", "learning_rate": 1.0}), 0.0)
    np.testing.assert_allclose(update["backbone"]["kernel"], -2e-4 * 5, rtol=1e-6)
    assert not update["backbone"]["bias"].any()
    assert not update["head"]["kernel"].any()


def test_l2_goes_through_adam():
    # Adam's first step has the size of the rate, however small the gradient.
    update = updates(recipe("resnet20"), 0.0)
    np.testing.assert_allclose(update["backbone"]["kernel"], -1e-3, rtol=1e-3)


def test_adam_has_keras_epsilon():
    np.testing.assert_allclose(updates(recipe("simple_cnn"), 1e-7)["head"]["kernel"], -5e-4, 1e-3)


def test_sgd_momentum_and_the_backbone_factor():
    settings = {"name": "sgd", "learning_rate": 0.1, "backbone_rate_factor": 0.5}
    update = updates(recipe("simple_cnn", optimizer=settings), 1.0, 1.0)
    np.testing.assert_allclose(update["head"]["kernel"], -0.19, rtol=1e-6)
    np.testing.assert_allclose(update["backbone"]["bias"], -0.095, rtol=1e-6)


def test_max_norm_axes_and_what_it_leaves_alone():
    params = {
        "conv": jnp.ones((3, 3, 32, 64)),
        "bias": jnp.full(64, 9.0),
        "dense": jnp.ones((99, 2)),
    }
    np.testing.assert_allclose(constrain(params, 3.0, False)["conv"], 1, atol=1e-6)
    bounded = constrain(params, 3.0, True)
    np.testing.assert_allclose(bounded["conv"], 3 / np.sqrt(288), rtol=1e-6)
    assert (bounded["bias"] == 9).all()
    assert (bounded["dense"] == 1).all()
