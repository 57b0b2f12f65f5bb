import json
import shutil
import signal
import subprocess
import sys
import time

import filelock
import jax
import numpy as np
import pytest
from helpers import (
    CLASSES,
    FAST,
    FAST_FLAGS,
    assert_same_run,
    assert_trees,
    cli,
    dataset_of,
    metrics,
    picture,
    save,
    snapshot,
    weights,
    write_cifar,
    write_photos,
)

import rootleaf
from rootleaf.input_pipeline.scaling import fit_scaling
from rootleaf.runs.formats import FORMAT_VERSION
from rootleaf.runs.run_folder import RunFolder
from rootleaf.training.step import SupervisedLearner


def test_the_run_folder_holds_what_the_docs_say(trained, photos):
    record = json.loads((trained / "run.json").read_text())
    assert (record["format_version"], record["classes"]) == (FORMAT_VERSION, CLASSES)
    assert record["data"]["source"] == str(photos)
    points = metrics(trained)
    assert [point["step"] for point in points] == [1, 2, 3, 5, 6, 10, 12, 18, 20, 24]
    assert all(point["loss"] > 0 and point["images_per_second"] > 0 for point in points)
    assert {"train_accuracy", "validation_loss", "validation_top1"} <= points[-1].keys()
    score = json.loads((trained / "eval.json").read_text())
    assert (score["split"], score["count"], score["top1"]) == ("validation", 15, 1)
    assert "top5" not in score
    (events,) = (trained / "tensorboard").iterdir()
    assert b"validation_top1" in events.read_bytes()


def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(trained, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    run = tmp_path / "run"
    rootleaf.train("tiny", photos, run, **FAST, max_steps=4)
    assert [point["step"] for point in metrics(run)] == [1, 2, 3, 4]
    rootleaf.train("tiny", moved, run, **FAST | {"epochs": 2}, residence="stream")
    run = run.rename(tmp_path / "elsewhere")
    rootleaf.train("tiny", moved, run, **FAST)
    assert_same_run(run, trained)


def test_streaming_and_decoding_on_the_fly_change_nothing(
    trained, photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("ROOTLEAF_CACHE", str(tmp_path / "cache"))
    rootleaf.train("tiny", photos, tmp_path / "run", **FAST, residence="stream", cache_limit_gb=0)
    assert "decoded as they are read" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", trained)


@pytest.mark.slow
def test_a_signal_saves_and_a_kill_loses_only_unsaved_steps(photos, tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "rootleaf", "train", "--config=tiny", f"--data={photos}"]
    command += [f"--workdir={run}", "--config.batch_size=8", "--config.epochs=100000"]

    def stop_after_more_lines(number):
        log = run / "metrics.jsonl"
        wanted = (log.read_bytes().count(b"\n") if log.exists() else 0) + 8
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while not log.exists() or log.read_bytes().count(b"\n") < wanted:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            process.send_signal(number)
            return process.communicate()[1], process.returncode

    message, status = stop_after_more_lines(signal.SIGTERM)
    saved = RunFolder(run).checkpoints.latest_step()
    assert status == 143
    assert f"Saved at step {saved:,}" in message
    stop_after_more_lines(signal.SIGKILL)
    assert RunFolder(run).checkpoints.latest_step() == saved
    for workdir in (run, tmp_path / "unbroken"):
        rootleaf.train("tiny", photos, workdir, batch_size=8, epochs=100000, max_steps=saved + 20)
    assert_same_run(run, tmp_path / "unbroken")


def test_a_limit_that_is_not_reached_changes_nothing(trained, photos, tmp_path, capsys):
    rootleaf.train("tiny", photos, tmp_path, **FAST, memory_limit_gb=1000)
    assert "each batch in 1 x 8 images" in capsys.readouterr().err
    assert_trees(weights(tmp_path), weights(trained))


def test_checkpoints_follow_the_clock(photos, tmp_path):
    rootleaf.train("tiny", photos, tmp_path, **FAST, max_steps=3, checkpoint_every_seconds=0)
    earlier, last = sorted(path.name for path in (tmp_path / "state").iterdir())
    assert earlier in ("1", "2")  # the second dispatch takes one step or two
    assert last == "3"


def test_repeating_a_finished_run_trains_nothing(trained, photos, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert rootleaf.train("tiny", photos, run, **FAST).top1 == 1
    assert metrics(run) == metrics(trained)


def test_the_loss_nears_zero_on_a_few_images(tmp_path):
    write_cifar(tmp_path / "cifar", per_file=6)  # noise, so it can only be memorised
    model = {
        "widths": (8, 16, 32),
        "dense_widths": (64,),
        "pool_dropout": (0, 0, 0),
        "dense_dropout": 0,
    }
    settings = {"epochs": 120, "model": model, "optimizer": {"learning_rate": 3e-3}}
    score = rootleaf.train("simple_cnn", tmp_path / "cifar", tmp_path / "run", **settings)
    assert metrics(tmp_path / "run")[-1]["loss"] < 0.02
    assert (score.split, score.count) == ("test", 6)


@pytest.mark.slow
def test_quickstart_reaches_97_percent(tmp_path, capsys):
    assert cli("train", "--config=quickstart", "--workdir", tmp_path) == 0
    assert json.loads((tmp_path / "eval.json").read_text())["top1"] >= 0.97
    output = capsys.readouterr()
    assert "precision" in output.out
    assert all(word in output.err for word in ("Device: 1 x cpu", "1,438 train", "parameters"))


def test_short_runs_are_scored_with_fresh_batch_norm_statistics(trained, photos, tmp_path):
    stale = rootleaf.train("tiny", photos, tmp_path, **FAST, reestimate_batch_norm=False)
    assert_trees(weights(tmp_path)["params"], weights(trained)["params"])
    assert rootleaf.evaluate(trained).loss < stale.loss / 2


def test_the_pixel_mean_comes_from_training_images_only(tmp_path):
    images, _ = write_cifar(tmp_path / "cifar")
    scaling = fit_scaling("pixel_mean", dataset_of(tmp_path / "cifar", image_size=32))
    np.testing.assert_allclose(scaling["mean"], images.mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.seed=1"], "seed was 0, and is now 1"),
        (["--config.model.depth=14", "--config.batch_size=4"], "model.depth was 8"),
        (["--config=resnet20"], "schedule.kind was 'constant'"),
        ([], "the data has changed: 1,797 new"),
        (["--config.epoch=3"], "Did you mean 'epochs'"),
        (["--data=/no/such/folder"], "/no/such/folder does not exist"),
    ],
)
def test_a_mistake_leaves_a_run_untouched(trained, flags, message, capsys):
    before = snapshot(trained)
    assert cli("train", "--config=tiny", "--workdir", trained, *FAST_FLAGS, *flags) == 2
    assert message in capsys.readouterr().err
    assert snapshot(trained) == before


def test_epochs_are_part_of_a_run_whose_rate_changes(photos, tmp_path):
    settings = {**FAST, "max_steps": 1, "schedule": {"kind": "cosine"}}
    rootleaf.train("tiny", photos, tmp_path, **settings)
    with pytest.raises(rootleaf.UserError, match="epochs was 4, and is now 5"):
        rootleaf.train("tiny", photos, tmp_path, **settings | {"epochs": 5})


def test_folders_that_are_not_free_are_refused(photos, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("someone's")
    with pytest.raises(rootleaf.UserError, match=r"holds metrics\.jsonl, but no run\.json"):
        rootleaf.train("tiny", photos, tmp_path)
    with pytest.raises(rootleaf.UserError, match="is a file"):
        rootleaf.train("tiny", photos, tmp_path / "metrics.jsonl")
    assert (tmp_path / "metrics.jsonl").read_text() == "someone's"
    with (
        filelock.FileLock(tmp_path / "busy/.lock"),
        pytest.raises(rootleaf.UserError, match="Another"),
    ):
        rootleaf.train("tiny", photos, tmp_path / "busy")


def test_bad_data_leaves_no_folder_behind(tmp_path, capsys):
    write_cifar(tmp_path / "cifar")
    (tmp_path / "cifar/test_batch.bin").write_bytes(bytes(100))
    assert (
        cli("train", "--config=tiny", "--data", tmp_path / "cifar", "--workdir", tmp_path / "run")
        == 2
    )
    assert "test_batch.bin" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_diverging_run_stops_without_saving(photos, tmp_path):
    with pytest.raises(rootleaf.UserError, match=r"lower optimizer\.learning_rate"):
        rootleaf.train("tiny", photos, tmp_path, **FAST, optimizer={"learning_rate": 1e30})
    assert RunFolder(tmp_path).checkpoints.latest_step() is None


def test_a_newer_format_and_a_damaged_checkpoint_are_named(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(run / "state/24/model")
    with pytest.raises(rootleaf.UserError, match="state/24 cannot be read"):
        rootleaf.load(run)
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(rootleaf.UserError, match="format version 99"):
        rootleaf.load(run)


def test_evaluation_keeps_the_saved_split_when_photos_are_added(tmp_path):
    data = write_photos(tmp_path / "data", {"": 18})
    score = rootleaf.train("tiny", data, tmp_path / "run", **FAST, max_steps=1)
    for i in range(9):
        save(data / "lime" / f"new{i}.png", picture(1000 + i))
    assert rootleaf.evaluate(tmp_path / "run").count == score.count + 9
    assert rootleaf.evaluate(tmp_path / "run", split="train").count == 54 - score.count


def test_keep_best_keeps_the_best_validation_epoch_through_a_resume(photos, tmp_path):
    # From the third epoch on, the rate ruins the network.
    schedule = {"kind": "steps", "step_epochs": (2,), "step_factors": (3000,)}
    settings = {"schedule": schedule, "keep": "best", "optimizer": {"l2": 1.0}, **FAST}
    score = rootleaf.train("tiny", photos, tmp_path / "whole", **settings)
    epochs = [point for point in metrics(tmp_path / "whole") if "validation_top1" in point]
    best = max(epochs, key=lambda point: (point["validation_top1"], -point["validation_loss"]))
    assert best != epochs[-1]
    assert score.loss == pytest.approx(best["validation_loss"])
    assert rootleaf.evaluate(tmp_path / "whole").loss == pytest.approx(score.loss, rel=1e-4)
    for steps in 20, None:
        rootleaf.train("tiny", photos, tmp_path / "parts", max_steps=steps, **settings)
    assert_trees(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_the_test_split_never_chooses_the_best(tmp_path):
    data = write_photos(tmp_path / "data", {"train": 3, "test": 1})
    with pytest.raises(rootleaf.UserError, match="validation_fraction"):
        rootleaf.train("tiny", data, tmp_path / "run", keep="best")


def test_with_an_average_the_model_is_the_average_and_training_is_unchanged(
    trained, photos, tmp_path
):
    rootleaf.train("tiny", photos, tmp_path, **FAST, ema_decay=0.99)
    state = RunFolder(tmp_path).checkpoints.restore("training")
    assert_trees(state["params"], weights(trained)["params"], atol=1e-5)
    assert_trees(weights(tmp_path)["params"], state["ema"]["params"])
    assert (
        np.abs(state["ema"]["params"]["head"]["kernel"] - state["params"]["head"]["kernel"]).max()
        > 1e-3
    )


def test_bfloat16_learns_and_is_scored_in_float32(photos, tmp_path):
    score = rootleaf.train("tiny", photos, tmp_path, **FAST, precision="bfloat16")
    assert score.top1 == 1
    assert {value.dtype for value in jax.tree.leaves(weights(tmp_path))} == {np.dtype("float32")}


def test_a_step_that_fails_shows_the_loop_in_its_traceback(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(SupervisedLearner, "train_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        rootleaf.train("tiny", photos, tmp_path, **FAST)
    assert "loop.py" in [entry.path.name for entry in caught.traceback]
