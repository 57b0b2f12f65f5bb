"""Each fault is a real one: a real kill, a real full disk, real bytes changed."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import types

import numpy as np
import pytest
from helpers import (
    FAST,
    FAST_FLAGS,
    assert_same_run,
    assert_trees,
    cli,
    dataset_of,
    metrics,
    snapshot,
    weights,
)
from soak import soak

import rootleaf
from rootleaf import UserError
from rootleaf.runs import model_folder
from rootleaf.runs.run_folder import RunFolder
from rootleaf.training import trained as trained_models
from rootleaf.training.evaluation import Evaluator


def command(photos, run, *flags):
    words = ["train", "--config=tiny", f"--data={photos}", f"--workdir={run}", *FAST_FLAGS]
    return [sys.executable, "-m", "rootleaf", *words, "--config.report=false", *flags]


def fails(words, message):
    result = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    assert message in result.stderr


@pytest.fixture
def halfway(photos, tmp_path):
    """A run with checkpoints at steps 5 and 10 of 24."""
    for steps in 5, 10:
        rootleaf.train("tiny", photos, tmp_path / "run", max_steps=steps, **FAST)
    return tmp_path / "run"


@pytest.mark.slow
def test_random_kills_change_nothing(tmp_path):
    soak(tmp_path, kills=3, seed=0, kinds=("hierarchy",))


@pytest.mark.parametrize("epoch", [1, 4])
@pytest.mark.parametrize(
    "work", [(Evaluator, "__call__"), (trained_models, "_measured_statistics")]
)
def test_a_signal_does_not_wait_for_a_score(trained, photos, tmp_path, monkeypatch, epoch, work):
    calls, score = [], getattr(*work)

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == epoch:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
            raise AssertionError("the score went on")
        return score(*arguments)

    monkeypatch.setattr(*work, interrupted)
    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {6 * epoch}"):
        rootleaf.train("tiny", photos, tmp_path, **FAST)
    for _ in range(2):
        rootleaf.train("tiny", photos, tmp_path, **FAST)
        assert_same_run(tmp_path, trained)
    assert all(point["images_per_second"] > 0 for point in metrics(tmp_path))


@pytest.mark.parametrize("free_kb", [0, 60])  # the log fails, or the checkpoint does
@pytest.mark.slow
def test_a_full_disk(halfway, trained, photos, tmp_path, free_kb):
    (disk := tmp_path / "disk").mkdir()
    script = (
        'disk=$1 run=$2 free=$3; shift 3; mount -t tmpfs -o size=4m x "$disk" || exit 99; '
        'cp -a "$run" "$disk/run"; head -c "${free}k" /dev/zero >"$disk/spare"; '
        'cat /dev/zero >"$disk/rest" 2>/dev/null; rm "$disk/spare"; '
        '"$@"; status=$?; rm -r "$run"; cp -a "$disk/run" "$run"; exit $status'
    )
    private = ["unshare", "--map-root-user", "--mount"]
    probe = [*private, "mount", "-t", "tmpfs", "x", disk]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this machine does not let a process mount a disk of its own")
    before = weights(halfway)
    words = [*private, "sh", "-c", script, "sh", disk, halfway, str(free_kb)]
    fails([*words, *command(photos, disk / "run")], "Repeat the command once that is mended")
    assert_trees(weights(halfway), before)
    rootleaf.train("tiny", photos, halfway, **FAST)
    assert_same_run(halfway, trained)


@pytest.mark.slow
def test_a_read_only_folder_is_refused_for_training_and_still_scores(halfway, photos):
    obeying = []
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root ignores permissions")
        obeying = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    subprocess.run(["chmod", "-R", "a-w", halfway], check=True)
    before = snapshot(halfway)
    fails([*obeying, *command(photos, halfway)], f"Cannot write to {halfway}")
    words = [*obeying, sys.executable, "-m", "rootleaf", "eval", f"--workdir={halfway}"]
    result = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "15 images" in result.stdout
    assert os.strerror(errno.EACCES) in result.stderr
    assert snapshot(halfway) == before
    subprocess.run(["chmod", "-R", "u+w", halfway], check=True)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def largest_file(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: flip_a_bit(largest_file(step / "training")),
        lambda step: largest_file(step / "model").write_bytes(b""),
        lambda step: shutil.rmtree(step / "progress"),
    ],
)
def test_training_goes_on_from_before_a_damaged_checkpoint(
    halfway, trained, photos, capsys, damage
):
    damage(halfway / "state/10")
    rootleaf.train("tiny", photos, halfway, **FAST)
    assert "goes on from step 5" in capsys.readouterr().err
    assert (halfway / "state/damaged-10-1").is_dir()
    assert_same_run(halfway, trained)


def test_a_damaged_model_never_predicts_and_a_last_checkpoint_is_never_dropped(halfway, photos):
    flip_a_bit(largest_file(halfway / "state/10/model"))
    with pytest.raises(UserError, match=r"(?s)state/10 cannot be read.*repeat the train"):
        rootleaf.load(halfway)
    shutil.rmtree(halfway / "state/5")
    before = snapshot(halfway)
    with pytest.raises(UserError, match="move it away"):
        rootleaf.train("tiny", photos, halfway, **FAST)
    assert snapshot(halfway) == before


def test_damaged_caches_change_nothing(trained, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROOTLEAF_CACHE", str(tmp_path / "cache"))
    rootleaf.train("finetune", photos, tmp_path / "a", weights=trained, freeze=True, **FAST)
    flip_a_bit(largest_file(tmp_path / "cache/embeddings"))
    (pixels,) = (tmp_path / "cache").rglob("pixels.bin")
    whole = pixels.read_bytes()
    pixels.write_bytes(bytes(len(whole)))
    rootleaf.train("finetune", photos, tmp_path / "b", weights=trained, freeze=True, **FAST)
    assert capsys.readouterr().err.count("is being mended") == 1
    assert pixels.read_bytes() == whole
    assert_same_run(tmp_path / "a", tmp_path / "b")
    pixels.with_name("index.db").write_bytes(bytes(range(256)) * 16)
    with pytest.raises(UserError, match="delete that folder"):
        dataset_of(photos)


def test_a_loss_that_turns_non_finite_keeps_the_last_good_step(photos, tmp_path):
    schedule = {"kind": "steps", "step_epochs": (1,), "step_factors": (1e38,)}
    with pytest.raises(UserError, match=r"lower optimizer\.learning_rate"):
        rootleaf.train(
            "tiny", photos, tmp_path, schedule=schedule, checkpoint_every_seconds=0, **FAST
        )
    assert RunFolder(tmp_path).checkpoints.latest_step() == 6
    assert np.isfinite(rootleaf.evaluate(tmp_path).loss)


@pytest.mark.slow
def test_running_out_of_memory(photos, tmp_path):
    limited = ["sh", "-c", 'ulimit -d 4000000; exec "$@"', "sh"]
    flags = "--config.image_size=512", "--config.batch_size=42", "--config.model.width=128"
    fails([*limited, *command(photos, tmp_path, *flags)], "memory_limit_gb")
    assert rootleaf.train("tiny", photos, tmp_path, **FAST, max_steps=1).count == 15


def test_data_that_changed_is_named(halfway, photos, tmp_path, capsys):
    changed, before = shutil.copytree(photos, tmp_path / "changed"), snapshot(halfway)
    (changed / "train/lime/3.png").rename(changed / "train/berry/99.png")
    assert cli(*command(changed, halfway)[3:]) == 2
    assert "1 new, such as train/berry/99.png; 1 gone" in capsys.readouterr().err
    assert snapshot(halfway) == before


@pytest.mark.slow
def test_a_second_process_is_turned_away(photos, tmp_path, capsys):
    words = command(photos, tmp_path, "--config.epochs=1000000")
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if line.startswith("Epoch"))
        try:
            assert cli(*words[3:]) == 2
        finally:
            first.send_signal(signal.SIGTERM)
        first.communicate()
    assert "Another process is training" in capsys.readouterr().err
    assert first.returncode == 143
    steps = [point["step"] for point in metrics(tmp_path)]
    assert steps == sorted(set(steps))
    assert json.loads((tmp_path / "run.json").read_text())["config"]["epochs"] == 1000000


def test_inputs_past_a_limit_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2_100_000_000)
    with pytest.raises(UserError, match="limit for a table"):
        dataset_of(tmp_path / "huge.csv")
    header = tarfile.TarInfo("train.bin")
    header.size = 5_000_000_000
    (tmp_path / "bomb.tar").write_bytes(header.tobuf() + bytes(1024))
    with pytest.raises(UserError, match="over the limit of 1 GB"):
        dataset_of(tmp_path / "bomb.tar")


def test_a_rotated_checkpoint_leaves_only_empty_files_for_a_drives_bin(halfway, photos, tmp_path):
    """A file that is held open outlives its deletion, as one in the bin does."""
    os.link(largest_file(halfway / "state/5/model"), backup := tmp_path / "backup")
    size = backup.stat().st_size
    with largest_file(halfway / "state/5/training").open("rb") as binned:
        rootleaf.train("tiny", photos, halfway, max_steps=15, **FAST)
        assert os.fstat(binned.fileno()).st_size == 0
    assert sorted(path.name for path in (halfway / "state").iterdir()) == ["10", "15"]
    assert backup.stat().st_size == size > 0


@pytest.mark.parametrize(("enabled", "is_refused"), [(0, True), (1, False)])
def test_a_path_too_long_for_windows_is_refused_first(tmp_path, monkeypatch, enabled, is_refused):
    ntdll = types.SimpleNamespace(RtlAreLongPathsEnabled=lambda: enabled)
    monkeypatch.setattr(model_folder, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(model_folder.ctypes, "windll", types.SimpleNamespace(ntdll=ntdll), False)
    outcome = (
        pytest.raises(UserError, match="LongPathsEnabled")
        if is_refused
        else contextlib.nullcontext()
    )
    with outcome, RunFolder(tmp_path / ("x" * 120)).locked():
        assert not is_refused
