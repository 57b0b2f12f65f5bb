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
from helpers import (
    FAST_FLAGS,
    SGD,
    assert_trees,
    cli,
    experiment_of,
    first_block,
    first_state,
    take_steps,
)
from helpers import metrics as logged
from jax.flatten_util import ravel_pytree

from rootleaf import UserError
from rootleaf.input_pipeline.batching import Layout, epoch_order
from rootleaf.runtime import devices
from rootleaf.training import memory_limit
from rootleaf.training.experiment import class_weights
from rootleaf.training.memory_limit import Plan, argument_shapes, with_plan

SMALL_VGG = {"image_size": 32, "model": {"width": 2, "dense_widths": (8,)}}
SMALL_CNN = {"image_size": 8, "model": {"widths": (8, 8, 8), "dense_widths": (32,)}}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "cpu_options", dict)
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "on_gpu", lambda: True)


@pytest.mark.slow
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
        state, metrics = take_steps(experiment_of(photos, name, optimizer=SGD, **changes), 1)
        results.append((metrics.sums["loss"][0], ravel_pytree(state.opt_state[1])[0]))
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


@pytest.mark.slow
def test_micro_batches_and_rematerialisation_give_the_unsplit_update(photos):
    mixed = {"augment": {"mixup": 1.0}}
    experiment = experiment_of(photos, "resvgg16", optimizer=SGD, **mixed, **SMALL_VGG)
    start = first_state(experiment).params
    divided = with_plan(Plan(8, remat=True), experiment.learner)
    whole = take_steps(experiment, 1)
    split = take_steps(dataclasses.replace(experiment, learner=divided), 1)
    assert_trees(whole[1], split[1], rtol=1e-5)
    for before, a, b in zip(
        *map(jax.tree.leaves, (start, whole[0].params, split[0].params)), strict=True
    ):
        change = np.abs(a - before).max()
        assert change > 0
        np.testing.assert_allclose(a, b, atol=1e-3 * change + 2e-7 * np.abs(a).max())


def test_a_stack_trains_alike_unrolled_and_in_a_rematerialised_loop(photos):
    experiment = experiment_of(photos, batch_size=8, optimizer=SGD, model={"depth": 20, "width": 4})
    looped = with_plan(Plan(1, remat=True), experiment.learner)
    assert_trees(
        take_steps(dataclasses.replace(experiment, learner=looped), 2),
        take_steps(experiment, 2),
        atol=1e-4,
        rtol=1e-4,
    )


def test_a_gpus_program_takes_the_same_steps_and_only_those_asked_for(photos, request):
    settings = {"batch_size": 8, "optimizer": SGD, "ema_decay": 0.9, "model": {"depth": 14}}
    expected = take_steps(experiment_of(photos, **settings), 4)
    request.getfixturevalue("as_on_a_gpu")
    experiment = experiment_of(photos, **settings)
    assert experiment.learner.runs_whole_blocks
    assert experiment.learner.layout.block_steps == 6
    halfway, _ = take_steps(experiment, 2)
    state, metrics = take_steps(experiment, 4, halfway)
    assert (halfway.step, state.step) == (2, 4)
    assert_trees(state, expected[0], atol=2e-4, rtol=1e-4)
    np.testing.assert_allclose(metrics.sums["loss"][2:4], expected[1].sums["loss"][2:4], rtol=1e-4)


def test_the_memory_limit_picks_the_fastest_plan_that_fits(photos, monkeypatch):
    def fitted(limit):
        settings = {"batch_size": 32, "memory_limit_gb": limit, **SMALL_CNN}  # activations dominate
        experiment = experiment_of(photos, "simple_cnn", **settings)
        with monkeypatch.context() as patch:
            patch.setattr(devices, "on_cpu", lambda: False)  # count the program alone
            learner = memory_limit.learner_that_fits(experiment, None, 0)
            return learner.layout.micro_batches, memory_limit._needs_gb(experiment, learner, 0)

    parts, needed = fitted(1.0)
    assert parts == 1
    assert fitted(0.999 * needed)[0] > 1
    with pytest.raises(UserError, match="smallest form"):
        fitted(1e-6)


def test_a_plan_that_the_compiler_refuses_for_its_size_is_passed_over(photos, monkeypatch):
    """A TPU's compiler raises, where others report a size."""
    experiment = experiment_of(photos, "simple_cnn", batch_size=8, memory_limit_gb=99, **SMALL_CNN)
    compile_program = jax.stages.Lowered.compile

    def refusing(program, *arguments):
        labels = program.args_info[0][2][0].labels
        if labels.shape[-2] < 4:  # the micro-batches
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
        return compile_program(program, *arguments)

    monkeypatch.setattr(jax.stages.Lowered, "compile", refusing)
    assert memory_limit.learner_that_fits(experiment, None, 0).layout.micro_batches == 4


def test_batch_norm_is_rematerialised_before_it_is_split_and_never_sees_one_image(photos):
    learner = experiment_of(photos, batch_size=8).learner
    assert memory_limit.plans(learner) == [(1, False), (1, True), (2, True), (4, True)]


def test_max_norm_holds_after_a_huge_step(photos):
    experiment = experiment_of(
        photos, "simple_cnn", optimizer={"learning_rate": 100.0}, **SMALL_CNN
    )
    state, _ = take_steps(experiment, 1)
    for name in ("conv1", "conv2", "conv3"):
        norms = np.linalg.norm(state.params["backbone"][name]["kernel"], axis=0)
        assert norms.max() == pytest.approx(3, rel=1e-5)
    assert np.abs(state.params["backbone"]["conv1"]["bias"]).max() > 50


def test_each_step_draws_new_masks_and_warps(photos):
    experiment = experiment_of(photos, batch_size=8, optimizer={"learning_rate": 1e-30})
    same_batch = jax.tree.map(lambda x: np.repeat(x[:, :1], 6, axis=1), first_block(experiment))
    _, metrics = take_steps(experiment, 3, block=same_batch)
    assert len(set(np.round(metrics.sums["loss"][:3], 3).tolist())) == 3


def test_balanced_weights_equalise_the_classes():
    labels = np.array([0, 0, 0, 0, 0, 0, 1, 1, 1, 1])
    dataset = types.SimpleNamespace(labels=labels, classes="ab", splits={"train": np.arange(8)})
    assert class_weights("balanced", dataset).tolist() == pytest.approx([2 / 3, 2])
    assert class_weights("none", dataset).tolist() == [1, 1]


def test_each_image_counts_with_the_weight_of_its_own_class(photos):
    experiment = experiment_of(photos, batch_size=8)
    ones = dataclasses.replace(experiment.learner, loss=lambda logits, _: 1 + 0 * logits[:, 0])
    hyper = experiment.hyperparameters._replace(class_weights=np.float32([1, 10, 100]))
    block = first_block(experiment)
    ((_, metrics),) = ones.train_steps([first_state(experiment)], [(hyper, 1)], [block])
    counts = np.bincount(np.ravel(block.labels[0, 0]), minlength=3)
    assert len(set(counts)) > 1
    assert metrics.sums["loss"][0] == counts @ [1, 10, 100]


def test_the_average_of_the_weights_starts_short_and_then_has_its_decay(photos):
    experiment = experiment_of(photos, batch_size=8, ema_decay=0.15)
    start = first_state(experiment).params
    one, two = (take_steps(experiment, steps)[0] for steps in (1, 2))
    expected = jax.tree.map(
        lambda a, b, c: 0.15 * (0.1 * a + 0.9 * b) + 0.85 * c, start, one.params, two.params
    )
    assert_trees(two.ema["params"], expected, atol=1e-6)


def lowered(learner, arguments, platform):
    """The output is sharded because JAX 0.7 cannot export a replicated one."""
    steps = devices.data_parallel(learner.train_on_blocks, sharded_output=True)
    return jax.export.export(jax.jit(steps), platforms=[platform])(*arguments).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tiny", {"augment": {"mixup": 0.2, "cutmix": 1.0}}),
        ("resvgg16", SMALL_VGG),
        ("cifar10_fast", {"batch_size": 8}),
    ],
)
def test_the_step_lowers_for_accelerators_in_bfloat16(photos, as_on_a_gpu, platform, name, changes):
    experiment = experiment_of(photos, name, precision="bfloat16", **changes)
    text = lowered(experiment.learner, argument_shapes(experiment, experiment.learner), platform)
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all("xbf16>" in line and "xf32>" not in line for line in convolutions)
    assert any("[f, 0, 1, b]" in line for line in convolutions)  # XLA's gradient, not the CPU's


@pytest.mark.slow
def test_seeds_train_together_in_a_gpus_program(photos, as_on_a_gpu, tmp_path):
    where = f"--data={photos}", f"--workdir={tmp_path}"
    flags = "--seeds=0,1", "--together", "--config.max_steps=2", *FAST_FLAGS
    assert cli("train", "--config=tiny", *where, *flags) == 0
    first, second = (logged(tmp_path / f"seed-{seed}")[-1] for seed in (0, 1))
    assert first["step"] == second["step"] == 2
    assert first["loss"] != second["loss"]


def test_five_seeds_lower_to_the_convolutions_of_one(photos, as_on_a_gpu):
    experiment = experiment_of(photos, precision="bfloat16")
    one = argument_shapes(experiment, experiment.learner)

    def convolutions(arguments):
        return lowered(experiment.learner, arguments, "cuda").count("stablehlo.convolution")

    assert convolutions([argument * 5 for argument in one]) == convolutions(one) > 0


ON_DEVICES = """
import pickle, sys
import jax, rootleaf
from helpers import SGD, cli, experiment_of, take_steps

photos, out = sys.argv[1:]
settings = {"batch_size": 8, "optimizer": SGD, "augment": {"mixup": 1.0, "cutmix": 1.0}}
ours = experiment_of(photos, **settings)
settings["augment"]["extra"] = "own_parts:noise"
stock = experiment_of(photos, **settings, model={"name": "own_parts:Net", "dropout": 0.0})
# After one step, SGD's momentum is the gradient.
with open(out + ".pickle", "wb") as file:
    pickle.dump([[take_steps(ours, 1), take_steps(stock, 1)], take_steps(ours, 4)], file)
rootleaf.train("tiny", photos, out, batch_size=8, optimizer=SGD, max_steps=4, residence="stream",
               pretrain={"targets": "all", "batch_size": 5})
if jax.device_count() > 1:
    sys.exit(cli("train", "--config=tiny", "--config.batch_size=6", "--workdir", out + "-6"))
"""


@pytest.mark.slow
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
