import subprocess
import sys

import pytest
from helpers import cli, recipe

from rootleaf import UserError
from rootleaf.cli.arguments import parse
from rootleaf.settings.checks import check_config
from rootleaf.settings.loading import load_recipe, recipe_names


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_is_valid_and_locked(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, config, *_ = load_recipe(f"configs/{name}.py")
    check_config(config)
    assert found == name
    assert config.is_locked
    assert config.data or config.data_hint


def test_overrides_take_any_position_and_usual_spelling():
    words = (
        "train --config.epochs 7 --config=resnet20 --config.max_steps=1e3 --noconfig.augment.flip"
    )
    words += " --config.schedule.step_epochs=1,2 --config.schedule.step_factors=[.5,.25]"
    words += " --config.model.dense_widths=64 --config.optimizer.max_norm_per_filter"
    words += " --config.schedule.kind=Steps"
    words += " --config.memory_limit_gb=2 --config.reestimate_batch_norm=True"
    config = recipe("resvgg16", **parse(words.split()).overrides)
    check_config(config)
    assert (config.epochs, config.max_steps, config.memory_limit_gb) == (7, 1000, 2.0)
    assert (config.augment.flip, config.optimizer.max_norm_per_filter) == (False, True)
    assert (config.schedule.step_epochs, config.schedule.step_factors) == ((1, 2), (0.5, 0.25))
    assert (config.model.dense_widths, config.reestimate_batch_norm) == ((64,), "true")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("--config.epochs=many", "epochs is 'many', but must be a whole number"),
        ("--config.epochs=2.5", "must be a whole number"),
        ("--config.epochs=None", "must be a whole number"),
        ("--config.batch_size=0", "batch_size is 0"),
        ("--config.optimizer.learning_rate=1e999", "optimizer.learning_rate is inf"),
        ("--config.optimizer.name=adm", "Did you mean 'adam'?"),
        ("--config.model.dropout=1", "less than 1"),
        ("--config.model.depth=21", "6n + 2"),
        ("--config.model.name=vgg16", "has no setting batch_norm"),
        ("--config.schedule.step_epochs=3", "a constant schedule has no steps"),
        ("--config.weight_decay=0.1", "Did you mean optimizer.weight_decay?"),
        ("--config.ema_decay=1", "less than 1"),
        ("--config.freeze=true", "no weights"),
        ("--config=resnet21", "The recipes are"),
        ("--config=resvgg16", "needs --data. Intel scenes are on Kaggle"),
        ("--work_dir=x", "Did you mean '--workdir'?"),
        ("--epochs=3", "--config.FIELD=VALUE"),
    ],
)
def test_mistakes_name_the_cause_and_write_nothing(flag, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli("train", "--config=tiny", flag) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_users_recipe_file(tmp_path):
    path = tmp_path / "odd:name.py"
    text = "from rootleaf.configs import tiny\n"
    text += "def get_config():\n c = tiny.get_config()\n c.{}\n return c"
    path.write_text(text.format("epochs = 9"))
    assert recipe(path).epochs == 9
    path.write_text(text.format("epoch = 9"))
    with pytest.raises(UserError, match="no field 'epoch'"):
        recipe(path)
    path.write_text(text.format("epochs = nine"))
    with pytest.raises(UserError, match="line 4: NameError"):
        recipe(path)


def test_help_and_reading_data_import_no_heavy_library():
    code = "import sys, rootleaf.cli.main, rootleaf.input_pipeline.dataset; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "rootleaf.input_pipeline.decoding" in modules
    assert not {"jax", "flax", "orbax", "sklearn", "tensorflow_datasets"} & set(modules)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epochs = None", "epochs is None, but must be a whole number"),
        ("optimizer.name = None", "optimizer.name is None, but must be text"),
        ("schedule.step_factors = None", "must be a list of numbers"),
        ("loss = len", "line 4: TypeError"),
        ("epochs = 'ten'", "line 4: TypeError"),
        ("model.depth = None", "model.depth is None"),
        ("model = type(c)({'name': 'cifar_resnet', 'depth': '8'})", "model.depth is '8'"),
        ("model.scale = len", "a run records only numbers, text and their lists"),
        ("update(augment=None)", "line 4: AttributeError"),
    ],
)
def test_a_field_of_the_wrong_type_in_a_recipe_is_named(line, message, tmp_path, capsys):
    text = "from rootleaf.configs import tiny\ndef get_config():\n c = tiny.get_config()\n"
    (tmp_path / "mine.py").write_text(f"{text} c.{line}\n return c")
    assert cli("train", "--config", tmp_path / "mine.py", "--workdir", tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
