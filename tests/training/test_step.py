import dataclasses
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_trees, dataset_of, recipe
from jax.flatten_util import ravel_pytree

from rootleaf import UserError, nets
from rootleaf.input_pipeline.batching import Feed, Layout, epoch_order
from rootleaf.runtime import devices
from rootleaf.training import memory_limit as memory
from rootleaf.training.task import Task, class_weights

SGD = {"name": "sgd", "learning_rate": 0.05}
SMALL_VGG = {"image_size": 32, "model": {"width": 2, "dense_widths": (8,)}}
SMALL_CNN = {"image_size": 8, "model": {"widths": (8, 8, 8), "dense_widths": (32,)}}


def make_task(source, name, **overrides):
    config = recipe(name, **overrides)
    dataset = dataset_of(source, name=name, **overrides)
    return Task(config, nets.build(config.model, len(dataset.classes)), dataset, None)


def take_steps(task, learner, steps):
    feed = Feed(task.dataset, learner.layout, 0, devices.mesh(), resident=True)
    block = next(feed.blocks(0, range(1)))
    state = devices.replicate(task.first_state(None))
    return jax.device_get(learner.run_steps(state, task.orders._replace(steps=steps), block))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("resnet20", {"image_size": 16, "model": {"depth": 8, "width": 32}}),
        ("resvgg16", {"image_size": 32, "model": {"width": 16, "dense_widths": (512, 512)}}),
    ],
)
def test_the_cpus_compiler_options_change_only_rounding(photos, monkeypatch, name, changes):
    """They let XLA fold biases, sums and ReLUs into oneDNN's calls."""
    if not devices.cpu_options():
        pytest.skip("this build of XLA has no oneDNN")
    results = []
    for options in devices.cpu_options, dict:
        monkeypatch.setattr(devices, "cpu_options", options)
        task = make_task(photos, name, optimizer=SGD, **changes)
        state, history = take_steps(task, task.learner, 1)
        results.append((history.loss[0], ravel_pytree(state.optimizer[1])[0]))
    (loss, gradient), (stock_loss, stock_gradient) = results
    assert loss == pytest.approx(stock_loss, rel=1e-5)
    assert np.linalg.norm(gradient - stock_gradient) < 5e-3 * np.linalg.norm(stock_gradient)


def test_an_epoch_covers_every_example_and_its_last_batch_wraps():
    layout = Layout(batch_size=4, block_steps=3)
    orders = [np.asarray(epoch_order(jax.random.key(0), epoch, 10)) for epoch in (0, 1)]
    assert sorted(orders[0]) == list(range(10))
    assert (orders[0] != orders[1]).any()
    assert layout.indices(orders[0], 0).ravel().tolist() == [*orders[0], *orders[0][:2]]


def test_a_micro_batch_holds_the_same_images_on_any_number_of_devices():
    one, four = (Layout(16, count, micro_batches=2).positions for count in (1, 4))
    for part in range(2):
        assert four[:, part].ravel().tolist() == one[:, part].ravel().tolist()


def test_micro_batches_and_rematerialisation_give_the_unsplit_update(photos):
    task = make_task(photos, "resvgg16", optimizer=SGD, **SMALL_VGG)
    start = task.first_state(None).params
    whole, split = (
        take_steps(task, learner, 1)
        for learner in (task.learner, memory.divided(task.learner, 8, True))
    )
    assert_trees(whole[1], split[1], rtol=1e-5)
    for before, a, b in zip(
        *map(jax.tree.leaves, (start, whole[0].params, split[0].params)), strict=True
    ):
        change = np.abs(a - before).max()
        assert change > 0
        np.testing.assert_allclose(a, b, atol=1e-3 * change + 2e-7 * np.abs(a).max())


def test_the_memory_limit_picks_the_fastest_form_that_fits(photos, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)  # count the program alone
    task = make_task(photos, "simple_cnn", batch_size=32, **SMALL_CNN)  # so activations dominate

    def needs(learner):
        stats = learner.run_steps.lower(*task.argument_shapes(learner)).compile().memory_analysis()
        return (stats.argument_size_in_bytes + stats.temp_size_in_bytes) / 1e9

    def parts(limit):
        task.learner.config.memory_limit_gb = limit
        learner = memory.fit_to_limit(task.learner, task.argument_shapes, False, None, 0)
        return learner.layout.micro_batches

    assert parts(1.0) == 1
    assert parts(0.999 * needs(task.learner)) > 1
    with pytest.raises(UserError, match="smallest form"):
        parts(1e-6)


def test_batch_norm_is_rematerialised_before_it_is_split_and_never_sees_one_image(photos):
    learner = make_task(photos, "tiny", batch_size=8).learner
    assert memory._forms(learner, True) == [(1, False), (1, True), (2, True), (4, True)]


def test_max_norm_holds_after_a_huge_step(photos):
    task = make_task(photos, "simple_cnn", optimizer={"learning_rate": 100.0}, **SMALL_CNN)
    state, _ = take_steps(task, task.learner, 1)
    for name in ("conv1", "conv2", "conv3"):
        norms = np.linalg.norm(state.params["backbone"][name]["kernel"], axis=0)
        assert norms.max() == pytest.approx(3, rel=1e-5)
    assert np.abs(state.params["backbone"]["conv1"]["bias"]).max() > 50


def test_each_step_draws_new_masks_and_warps(photos):
    task = make_task(photos, "tiny", batch_size=8, optimizer={"learning_rate": 1e-30})
    learner = dataclasses.replace(task.learner, layout=Layout(8, block_steps=3))
    block = next(
        Feed(task.dataset, learner.layout, 0, devices.mesh(), resident=True).blocks(0, range(1))
    )
    same_batch = jax.tree.map(lambda part: np.repeat(part[:, :1], 3, axis=1), block)
    _, sums = learner.run_steps(task.first_state(None), task.orders._replace(steps=3), same_batch)
    assert len(set(np.round(sums.loss, 3).tolist())) == 3


def test_balanced_weights_equalise_the_classes():
    labels = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 1])
    dataset = types.SimpleNamespace(labels=labels, classes="ab", splits={"train": np.arange(8)})
    assert class_weights("balanced", dataset).tolist() == pytest.approx([2 / 3, 2])
    assert class_weights("none", dataset).tolist() == [1, 1]


def test_class_weights_scale_the_loss(photos):
    task = make_task(photos, "tiny", batch_size=8)
    _, plain = take_steps(task, task.learner, 1)
    task.orders = task.orders._replace(class_weights=2 * task.orders.class_weights)
    _, doubled = take_steps(task, task.learner, 1)
    assert doubled.loss[0] == pytest.approx(2 * plain.loss[0])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [("tiny", {}), ("resvgg16", SMALL_VGG), ("cifar10_fast", {"batch_size": 8})],
)
def test_the_step_lowers_for_accelerators_in_bfloat16(photos, platform, name, changes, monkeypatch):
    monkeypatch.setattr(devices, "cpu_options", dict)
    task = make_task(photos, name, precision="bfloat16", **changes)
    program = jax.export.export(jax.jit(task.learner.run_steps), platforms=[platform])
    text = program(*task.argument_shapes(task.learner)).mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all("xbf16>" in line and "xf32>" not in line for line in convolutions)
    assert any("[f, 0, 1, b]" in line for line in convolutions)  # XLA's gradient, not the CPU's


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("cpu", "", "float32"),
        ("gpu", "7.5", "float32"),
        ("gpu", "12.0", "bfloat16"),
        ("tpu", "", "bfloat16"),
    ],
)
def test_precision_follows_the_device(platform, capability, expected):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert devices.compute_dtype("auto", device) == expected


ON_DEVICES = """
import pickle, sys
import jax, rootleaf
from helpers import cli
from training.test_step import SGD, make_task, take_steps

photos, out = sys.argv[1:]
task = make_task(photos, "tiny", batch_size=8, optimizer=SGD)
# After one step, SGD's momentum is the gradient.
with open(out + ".pickle", "wb") as file:
    pickle.dump([take_steps(task, task.learner, steps) for steps in (1, 4)], file)
rootleaf.train("tiny", photos, out, batch_size=8, optimizer=SGD, max_steps=4, residence="stream")
if jax.device_count() > 1:
    sys.exit(cli("train", "--config=tiny", "--config.batch_size=6", "--workdir", out + "-6"))
"""


def test_four_devices_agree_with_one(photos, tmp_path):
    def run(count):
        flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={count}"}
        command = [sys.executable, "-c", ON_DEVICES, photos, tmp_path / str(count)]
        options = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
        return subprocess.run(command, env=os.environ | flags, **options)

    one, four = run(1), run(4)
    assert one.returncode == 0, one.stderr
    assert four.returncode == 2, four.stderr
    assert "Device: 4 x cpu" in four.stderr
    assert "batch_size is 6, which the 4 devices do not divide" in four.stderr
    assert not (tmp_path / "4-6").exists()

    results = [np.load(tmp_path / f"{n}.pickle", allow_pickle=True) for n in (1, 4)]
    assert_trees(results[0][0], results[1][0], atol=2e-5, rtol=1e-5)
    assert_trees(results[0][1], results[1][1], atol=2e-4, rtol=1e-4)
    scores = [json.loads((tmp_path / f"{n}/eval.json").read_text()) for n in (1, 4)]
    assert scores[0]["count"] == scores[1]["count"] == 15
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=1e-3)
