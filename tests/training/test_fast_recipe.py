"""The techniques of `cifar10_fast`, each by itself and then together."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
import pytest
from helpers import assert_trees, metrics, recipe, weights

import rootleaf
from rootleaf import nets
from rootleaf.input_pipeline.augmentation import Augmentation
from rootleaf.input_pipeline.scaling import UNIT
from rootleaf.nets.fast_cnn import FastCnn
from rootleaf.settings.networks import parameter_count
from rootleaf.training.evaluation import logits_of
from rootleaf.training.experiment import loss_for
from rootleaf.training.muon import muon, orthogonalised

SMALL = {"image_size": 12, "batch_size": 8, "epochs": 3, "model": {"widths": (8, 8, 8)}}
SMALL["optimizer"] = {"muon": {"bias_rate_factor": 1.0, "head_rate_factor": 1.0}}
RNG = np.random.default_rng


def test_the_network_has_airbenchs_weights_and_a_bias_in_its_head():
    kernels = 9 * (24 * 64 + 64 * 64 + 64 * 256 + 3 * 256 * 256)
    rest = 12 * 24 + 24 + 2 * (64 + 256 + 256) + 2570
    assert parameter_count(nets.build(recipe("cifar10_fast").model, 10), 32) == kernels + rest


def test_the_stem_whitens_patches():
    images = RNG(0).normal(size=(50, 8, 8, 3)).cumsum(1).cumsum(3).astype(np.float32)
    kernel = FastCnn().fitted_params(lambda: images)["frozen"]["kernel"]
    layout = ("NHWC", "HWIO", "NHWC")
    maps = jax.lax.conv_general_dilated(images, kernel, (1, 1), "VALID", None, None, layout)
    rows = np.asarray(maps).reshape(-1, 24)
    expected = np.kron([[1, -1], [-1, 1]], np.eye(12))
    np.testing.assert_allclose(rows.T @ rows / len(rows), expected, atol=0.01)


@pytest.mark.parametrize("shape", [(3, 3, 2, 4), (4, 18)])
def test_muon_keeps_the_singular_vectors_and_evens_the_values(shape):
    kernel = RNG(0).normal(size=shape).astype(np.float32) * np.geomspace(1, 8, shape[-1])
    left, values, right = np.linalg.svd(kernel.reshape(-1, shape[-1]), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert values.min() > 0.6
    expected = (left * values @ right).reshape(shape)
    np.testing.assert_allclose(orthogonalised(kernel), expected, atol=1e-4)


def test_each_kind_of_weight_follows_its_own_rule():
    kernel, settings = jnp.full((1, 1, 1, 4), 3.0), recipe("cifar10_fast").optimizer
    backbone = {"frozen": {"kernel": kernel}, "conv": {"kernel": kernel, "bias": jnp.ones(4)}}
    params = {"backbone": backbone, "head": {"kernel": jnp.ones((1, 2)), "bias": jnp.ones(2)}}
    optimizer = muon(settings, lambda _: 0.1)
    grads = jax.tree.map(jnp.ones_like, params)
    new = optax.apply_updates(params, optimizer.update(grads, optimizer.init(params), params)[0])
    assert_trees(new["backbone"]["frozen"], backbone["frozen"])
    expected = 1 - 0.1 * orthogonalised(kernel)
    np.testing.assert_allclose(new["backbone"]["conv"]["kernel"], expected, rtol=1e-5)
    for value, pull in (
        (new["backbone"]["conv"]["bias"], 440 + 1 / 60),
        (new["head"]["kernel"], 0.085 + 1 / 60),
        (new["head"]["bias"], 0.085),
    ):
        np.testing.assert_allclose(value, 1 - 0.1 * 1.85 * pull, rtol=1e-5)


def test_each_image_is_mirrored_in_every_other_epoch():
    images = RNG(0).integers(256, size=(200, 4, 4, 3), dtype=np.uint8)
    keys = jax.random.split(jax.random.key(0), 200)
    augment = Augmentation(flip=True, alternate_flips=True)
    first, second = (np.asarray(augment(keys, images, epoch=epoch)) for epoch in (0, 1))
    np.testing.assert_array_equal(first, second[:, :, ::-1])
    assert (first == images).all((1, 2, 3)).mean() == pytest.approx(0.5, abs=0.1)


def test_whole_pixel_shifts_reflect_the_edges():
    image = RNG(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    keys = jax.random.split(jax.random.key(0), 200)
    outputs = Augmentation(shift_pixels=1)(keys, np.tile(image, (200, 1, 1, 1)))
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "reflect")
    expected = {padded[i : i + 5, j : j + 5].tobytes() for i in range(3) for j in range(3)}
    assert {output.tobytes() for output in np.asarray(outputs, np.uint8)} == expected


def test_label_smoothing_is_optaxs_and_spares_unused_outputs():
    logits, labels = RNG(0).normal(size=(3, 3)), np.arange(3)
    masked = np.pad(logits, [(0, 0), (0, 1)], constant_values=-1e9)
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(3), 0.2))
    np.testing.assert_allclose(
        loss_for(recipe("cifar10_fast"))(masked, np.eye(4)[labels]), expected, 1e-5
    )


def test_six_views_are_the_mirrored_centre_and_diagonal_shifts():
    network = nets.build({"name": "simple_cnn", "widths": (4, 4, 4), "dense_widths": ()}, 3)
    x = RNG(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    variables = jax.jit(network.initial_variables)(jax.random.key(0), x / 1) | {"scaling": UNIT}
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    views = [padded[:, i : i + 8, i : i + 8][:, :, ::way] for i in (0, 1, 1, 2) for way in (1, -1)]
    logits = jax.jit(logits_of, static_argnums=0)
    expected = np.mean([logits(network, variables, view) for view in views], 0)
    np.testing.assert_allclose(logits(network.clone(views=6), variables, x), expected, atol=1e-5)


def test_the_recipe_learns_resumes_and_exports(photos, tmp_path):
    rootleaf.train("cifar10_fast", photos, tmp_path, max_steps=4, **SMALL)
    stem = weights(tmp_path)["params"]["backbone"]["frozen"]
    score = rootleaf.train("cifar10_fast", photos, tmp_path, **SMALL)
    assert score.top1 == 1
    assert_trees(weights(tmp_path)["params"]["backbone"]["frozen"], stem)
    assert metrics(tmp_path)[-1]["learning_rate"] == pytest.approx(0.24 / 18, rel=1e-4)
    assert rootleaf.evaluate(tmp_path).loss == pytest.approx(score.loss)
    assert metrics(tmp_path)[-1]["validation_loss"] != pytest.approx(score.loss)  # one view
    assert rootleaf.export(tmp_path, tmp_path / "model.onnx") < 0.02
    constants = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(tensor.dims == [8, 24, 3, 3] for tensor in constants) == 1  # not one for each view
