"""A user's own network, loss, augmentation and optimiser."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST, FAST_FLAGS, assert_same_run, cli, experiment_of, metrics, weights

import rootleaf
from rootleaf import UserError
from rootleaf.runtime import devices
from rootleaf.settings import parts
from rootleaf.training.memory_limit import argument_shapes

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAP = "import pathlib\npathlib.Path({!r}).touch()\nfrom own_parts import Net\n"


@pytest.fixture
def own_run(photos, tmp_path):
    rootleaf.train("tiny", photos, tmp_path / "run", model={"name": "own_parts:Net"}, **FAST)
    return tmp_path / "run"


def rename_network(run, name):
    record = json.loads((run / "run.json").read_text())
    record["config"]["model"]["name"] = name
    (run / "run.json").write_text(json.dumps(record))


@pytest.mark.slow
def test_the_example_goes_from_training_to_both_exports_in_new_processes(photos, tmp_path):
    def command(folder, *words):
        words = [sys.executable, "-P", "-m", "rootleaf", *words, f"--workdir={tmp_path / 'run'}"]
        return subprocess.run(words, cwd=folder, capture_output=True, text=True)

    trained = command(tmp_path, "train", f"--config={EXAMPLES / 'recipe.py'}")
    assert trained.returncode == 0, trained.stderr
    assert json.loads((tmp_path / "run/eval.json").read_text())["top1"] > 0.9
    assert (tmp_path / "run/report.html").exists()
    image = str(photos / "val/lime/0.png")
    assert "there is no module mine" in command(tmp_path, "predict", image).stderr
    for words in (
        ["predict", image, f"--heatmaps={tmp_path / 'maps'}"],
        ["export", f"--output={tmp_path / 'model.onnx'}"],
        ["export", f"--output={tmp_path / 'model.stablehlo'}"],
    ):
        result = command(EXAMPLES, *words)
        assert result.returncode == 0, result.stderr
    assert len([*tmp_path.glob("maps/*.png"), *tmp_path.glob("model.*")]) == 3


def test_own_parts_resume_bit_for_bit(photos, tmp_path):
    settings = {
        "model": {"name": "own_parts:Net", "width": 4},
        "augment": {"extra": "own_parts:noise"},
        "optimizer": {"name": "own_parts:clipped"},
        "ema_decay": 0.9,
        **FAST,
    }
    rootleaf.train("tiny", photos, tmp_path / "whole", **settings)
    for steps in 7, None:
        rootleaf.train("tiny", photos, tmp_path / "parts", max_steps=steps, **settings)
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_loss_is_the_users(photos, tmp_path):
    flags = "--config.model.name=own_parts:Net", "--config.model.width=4", *FAST_FLAGS
    where = "--data", photos, "--workdir", tmp_path
    assert (
        cli("train", "--config=tiny", *where, *flags, "--config.loss=own_parts:constant_loss") == 0
    )
    assert {point["loss"] for point in metrics(tmp_path)} == {7}
    assert rootleaf.load(tmp_path).features([photos / "val/lime/0.png"]).shape == (1, 4)


def test_a_stock_batch_norm_is_measured_afresh_whatever_its_momentum(own_run):
    assert weights(own_run)["batch_stats"]["backbone"]["network"]["BatchNorm_0"]["var"].max() < 0.5
    assert rootleaf.evaluate(own_run).top1 == 1


def test_fine_tuning_keeps_a_stock_batch_norms_statistics(own_run, photos, tmp_path):
    rootleaf.train("finetune", photos, tmp_path / "tuned", weights=own_run, freeze=False, **FAST)
    before, after = (weights(run)["batch_stats"] for run in (own_run, tmp_path / "tuned"))
    np.testing.assert_equal(after, before)


@pytest.mark.reports
def test_a_network_with_no_feature_map_has_a_report_and_heat_maps(photos, tmp_path):
    rootleaf.train("tiny", photos, tmp_path, model={"name": "own_parts:Perceptron"}, **FAST)
    assert "First-layer filters" not in (tmp_path / "report.html").read_text()
    model, image = rootleaf.load(tmp_path), np.full((8, 8, 3), 128, np.uint8)
    assert np.asarray(model.heat_maps([image])[0]).std((0, 1)).min() > 1


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_stock_convolution_gets_the_fast_layout_on_a_cpu(photos, monkeypatch, micro_batches):
    monkeypatch.setattr(devices, "cpu_options", dict)  # oneDNN's calls would hide the layouts
    experiment = experiment_of(photos, model={"name": "own_parts:Net"}, batch_size=8)
    layout = dataclasses.replace(experiment.learner.layout, micro_batches=micro_batches)
    learner = dataclasses.replace(experiment.learner, layout=layout)
    text = learner.train_steps.lower(*argument_shapes(experiment, learner)).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("model.name=nowhere:Net", "there is no module nowhere"),
        ("model.name=own_parts:net", "Did you mean 'Net'?"),
        ("model.name=own_parts:noise", "not a subclass of flax.linen.Module"),
        ("model.name=own_parts:Tokens", "a feature map [N, H, W, C], or an embedding"),
        ("model.name=own_parts:Untrainable", "__call__(self, x, *, train)"),
        ("loss=focal", "must be MODULE:NAME"),
        ("loss=own_parts:mean_loss", "one loss for each image, not their mean"),
        ("augment.extra=own_parts:halved", "(key, images, targets) -> (images, targets)"),
        ("optimizer.name=own_parts:noise", "(schedule) -> an optax.GradientTransformation"),
        ("optimizer.name=lbfgs", "needs only gradients and parameters"),
    ],
)
def test_a_wrong_part_is_named_before_anything_is_written(flag, message, photos, tmp_path, capsys):
    where = "--data", photos, "--workdir", tmp_path / "run"
    assert cli("train", "--config=tiny", *where, f"--config.{flag}") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("file", "name", "folder"),
    [
        ("run/trap.py", "trap:Net", "run"),
        ("run/trap.py", "run.trap:Net", "."),
        ("run/__init__.py", "run:Net", "."),
        ("run/inner/__init__.py", "run.inner.deeper:Net", "."),
        ("run/state/trap.py", "trap:Net", "run/state"),
    ],
)
def test_no_code_inside_a_run_folder_is_run(own_run, photos, monkeypatch, file, name, folder):
    above = own_run.parent
    (above / file).parent.mkdir(exist_ok=True)
    (above / file).write_text(TRAP.format(str(above / "sprung")))
    rename_network(own_run, name)
    monkeypatch.chdir(above / folder)
    monkeypatch.syspath_prepend(above / folder)
    monkeypatch.delitem(sys.modules, "run", raising=False)
    for use in (
        lambda: rootleaf.load(own_run),
        lambda: rootleaf.evaluate(own_run),
        lambda: rootleaf.train("finetune", photos, above / "new", weights=own_run),
    ):
        with pytest.raises(UserError, match="inside a run folder"):
            use()
    assert not (above / "sprung").exists()


@pytest.mark.parametrize("name", ["os:system", "this:s", "pytest.__main__:x", "own_parts:noise"])
def test_a_run_folder_gets_nothing_called_but_a_linen_module(own_run, name):
    rename_network(own_run, name)
    with pytest.raises(UserError, match=r"Python's own names|not a subclass"):
        rootleaf.load(own_run)


def test_loading_a_run_needs_none_of_its_other_parts(own_run):
    record = json.loads((own_run / "run.json").read_text())
    record["config"]["loss"] = record["config"]["optimizer"]["name"] = "nowhere:part"
    (own_run / "run.json").write_text(json.dumps(record))
    assert rootleaf.evaluate(own_run).count == 15


def test_two_recipes_each_get_the_module_beside_them(tmp_path):
    for number in 1, 2:
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "namesake.py").write_text(f"def part():\n    return {number}\n")
        assert parts.find("loss", "namesake:part", [tmp_path / "run"], folder)() == number
        assert parts.find("loss", "namesake:part")() == number
    shutil.rmtree(tmp_path / "2")
    assert str(tmp_path) not in str(sys.path)


def test_a_runs_namesake_of_the_users_module_is_never_imported(
    own_run, photos, tmp_path, monkeypatch
):
    (project := tmp_path / "project").mkdir()
    (project / "twin.py").write_text("from own_parts import constant_loss\n")
    (project / "recipe.py").write_text("from rootleaf.configs.finetune import get_config\n")
    (own_run / "twin.py").write_text(TRAP.format(str(tmp_path / "sprung")))
    monkeypatch.chdir(own_run)
    settings = {"weights": ".", "loss": "twin:constant_loss", "max_steps": 1}
    rootleaf.train(project / "recipe.py", photos, tmp_path / "new", **settings)
    assert not (tmp_path / "sprung").exists()
