"""A run's score is its own, and each other score says what it is."""

import json
import shutil

import pytest
from helpers import FAST, FAST_FLAGS, cli, write_photos

import rootleaf
from rootleaf.reports.comparison import gather


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.reports
@pytest.mark.parametrize("is_older", [False, True])
def test_other_scores_leave_the_runs_own_in_compare_and_the_report(run, photos, is_older):
    own = rootleaf.evaluate(run)
    if is_older:
        (run / "score.json").unlink()
        older = json.loads((run / "eval.json").read_text())
        (run / "eval.json").write_text(json.dumps({k: older[k] for k in older if k != "data"}))
    report = (run / "report.html").read_bytes()
    for data, split in (photos / "train", None), (None, "train"):
        assert rootleaf.evaluate(run, data, split).count == 42
        last = json.loads((run / "eval.json").read_text())
        assert (last["count"], last["data"]) == (42, str(data or photos))
        (score,) = gather([run])[0].scores
        assert (score["count"], score["loss"]) == (15, own.loss)
        assert (run / "report.html").read_bytes() == report


def test_eval_counts_what_it_left_out_and_warns_of_a_parents_training_images(
    trained, photos, tmp_path, capsys
):
    rootleaf.train("finetune", photos / "train", tmp_path, weights=trained, **FAST)
    capsys.readouterr()
    score = rootleaf.evaluate(tmp_path, photos / "train")
    message = capsys.readouterr().err
    assert f"{42 - score.count} in the run's train split" in message
    assert f"{trained} was trained on {score.count} of the images" in message


def test_eval_takes_only_the_fields_that_say_how_data_is_read(run, photos, tmp_path, capsys):
    (tmp_path / "flat").mkdir()
    for path in photos.glob("val/lime/*.png"):
        shutil.copy(path, tmp_path / f"flat/lime_{path.name}")
    where = "--workdir", run, "--data", tmp_path / "flat"
    assert cli("eval", *where, "--config.label_pattern=^([a-z]+)_") == 0
    assert "5 images" in capsys.readouterr().out
    assert cli("eval", *where, "--config.image_size=9") == 2
    assert "image_size cannot be changed" in capsys.readouterr().err


def test_compare_keeps_apart_runs_whose_groups_or_images_differ(tmp_path):
    data = write_photos(tmp_path / "data", {"train": 14, "val": 5})

    def train(seed, lone_class):
        rows = "".join(f"{name},{name == lone_class}\n" for name in ("=1+1", "berry", "lime"))
        (tmp_path / "groups.csv").write_text("class,group\n" + rows)
        settings = {"seed": seed, "groups": tmp_path / "groups.csv", "max_steps": 1, **FAST}
        rootleaf.train("tiny", data, tmp_path / f"runs/{seed}", **settings)

    train(0, "lime")
    train(1, "lime")
    train(2, "berry")
    (data / "train/lime/0.png").unlink()
    train(3, "lime")
    assert [len(family.runs) for family in gather([tmp_path / "runs"])] == [2, 1, 1]


def test_a_sweep_trains_a_folder_for_each_value_and_compares_them(photos, tmp_path, capsys):
    flags = "--config=tiny", "--data", photos, "--workdir", tmp_path, *FAST_FLAGS
    assert cli("train", *flags, "--sweep=optimizer.learning_rate=0.01,oops") == 2
    assert not list(tmp_path.iterdir())
    assert cli("train", *flags, "--sweep=optimizer.learning_rate=0.01,1e-4") == 0
    table = capsys.readouterr().out
    for text in "0.01", "1e-4":
        record = json.loads((tmp_path / f"optimizer.learning_rate={text}/run.json").read_text())
        assert record["config"]["optimizer"]["learning_rate"] == float(text)
        assert f"optimizer.learning_rate={text}" in table


def test_a_score_carries_the_count_of_its_images_that_were_trained_on(tmp_path, capsys):
    data = write_photos(tmp_path / "data", {"train": 14, "val": 4})
    shutil.copy(data / "train/lime/0.png", data / "val/lime/copy.png")
    assert rootleaf.train("tiny", data, tmp_path / "run", max_steps=1, **FAST).trained_on == 1
    assert rootleaf.evaluate(tmp_path / "run").trained_on == 1
    assert cli("compare", tmp_path / "run") == 0
    assert "13 validation (1 trained on)" in capsys.readouterr().out


def test_a_mistyped_column_is_refused_in_scoring(run, photos, tmp_path):
    rows = "".join(f"{path},lime\n" for path in photos.glob("val/lime/*"))
    (tmp_path / "a.csv").write_text("path,label\n" + rows)
    with pytest.raises(rootleaf.UserError, match="chekced"):
        rootleaf.evaluate(run, tmp_path / "a.csv", columns={"label": "chekced"})
