import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_trees, recipe

from rootleaf.input_pipeline.batching import Layout
from rootleaf.nets import stacks
from rootleaf.settings.resolving import resolve
from rootleaf.training.optimizer import constrain, make_optimizer
from rootleaf.training.schedules import make_schedule
from rootleaf.training.step import Hyperparameters

PARAMS = {
    "backbone": {"kernel": jnp.full((3, 3, 2, 2), 5.0), "bias": jnp.full(2, 5.0)},
    "head": {"kernel": jnp.full((2, 2), 5.0)},
}


def filled(value):
    return {part: {k: v * 0 + value for k, v in layer.items()} for part, layer in PARAMS.items()}


def schedule_of(config, steps_per_epoch):
    hyper = Hyperparameters(
        None, None, None, steps_per_epoch, config.epochs, config.optimizer.learning_rate
    )
    traced = jax.jit(lambda hyper, step: make_schedule(config.schedule, hyper)(step))
    return lambda step: traced(hyper, step)


def updates(config, *gradients):
    optimizer = make_optimizer(resolve(config, "").optimizer, None, schedule_of(config, 10))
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
    np.testing.assert_allclose(constrain(3.0, False, params)["conv"], 1, atol=1e-6)
    bounded = constrain(3.0, True, params)
    np.testing.assert_allclose(bounded["conv"], 3 / np.sqrt(288), rtol=1e-6)
    assert (bounded["bias"] == 9).all()
    assert (bounded["dense"] == 1).all()


@pytest.mark.parametrize(
    ("changes", "drops"),
    [({}, [40, 60, 80, 90]), ({"schedule.step_epochs": (1, 2, 3, 20)}, [10, 20, 30])],
)
def test_the_drops_scale_with_the_run_unless_their_epochs_are_given(changes, drops):
    schedule = schedule_of(recipe("resnet164", epochs=10, **changes), 10)
    rates = np.array([schedule(step) for step in range(100)])
    assert (np.flatnonzero(np.diff(rates)) + 1).tolist() == drops


@pytest.mark.parametrize("name", ["adam", "sgd", "adamw", "lion", "rmsprop", "adadelta"])
def test_weight_decay_is_decoupled_and_spares_biases(name):
    with_decay, without = (
        updates(recipe("simple_cnn", optimizer={"name": name, "weight_decay": decay}), 1.0, 2.0)
        for decay in (0.1, 0.0)
    )
    difference = optax.tree.sub(with_decay, without)
    for part in "backbone", "head":
        np.testing.assert_allclose(difference[part]["kernel"], -1e-3 * 0.1 * 5, rtol=1e-4)
    assert not difference["backbone"]["bias"].any()


@pytest.mark.parametrize("name", ["lamb", "muon"])
def test_an_optimiser_takes_each_block_of_a_stack_for_a_layer(name):
    rng = np.random.default_rng(0)

    def draw():
        sizes = np.float32([1, 30]).reshape(2, 1, 1, 1, 1)
        layer = {
            "kernel": sizes * rng.normal(size=(2, 3, 3, 2, 4)),
            "bias": rng.normal(size=(2, 4)),
        }
        return jax.tree.map(jnp.float32, {"backbone": {"stage1_block1-2": {"conv1": layer}}})

    settings = {"name": name, "weight_decay": 0.1 if name == "lamb" else None}
    optimizer = make_optimizer(
        resolve(recipe("simple_cnn", optimizer=settings), "").optimizer, None, lambda _: 0.1
    )
    params, grads = draw(), draw()
    stacked = optimizer.update(grads, optimizer.init(params), params)[0]
    params, grads = stacks.unstack(params), stacks.unstack(grads)
    assert sorted(params["backbone"]) == ["stage1_block1", "stage1_block2"]
    apart = optimizer.update(grads, optimizer.init(params), params)[0]
    assert_trees(stacks.unstack(stacked), apart, rtol=1e-4, atol=1e-5)


def test_an_optimiser_of_optaxs_keeps_its_own_momentum_unless_one_is_given():
    for momentum in None, 0.9:
        config = recipe("simple_cnn", optimizer={"name": "rmsprop", "momentum": momentum})
        stock = optax.rmsprop(1e-3, momentum=momentum)
        state = stock.update(filled(1.0), stock.init(PARAMS))[1]
        assert_trees(updates(config, 1.0, 2.0), stock.update(filled(2.0), state)[0], rtol=1e-5)
