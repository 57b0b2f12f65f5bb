"""Real processes, on loopback alone."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_trees, cli, metrics, weights

import rootleaf
from rootleaf.runs.run_folder import RunFolder

pytestmark = pytest.mark.slow

SETTINGS = {"batch_size": 8, "optimizer.name": "sgd", "optimizer.learning_rate": 0.05}


def on_loopback():
    """Return the words that run a command on a machine whose name is a loopback address.

    gloo listens at whatever that name resolves to, so see that first, in the file.
    """
    lines = [line.partition("#")[0].split() for line in Path("/etc/hosts").read_text().splitlines()]
    addresses = [words[0] for words in lines if socket.gethostname() in words[1:]]
    if addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses):
        return []
    script = 'hostname localhost && exec "$@"'
    renamed = ["unshare", "--map-root-user", "--uts", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*renamed, "true"]).returncode:
        give_up = pytest.fail if os.environ.get("ROOTLEAF_CI") else pytest.skip
        give_up("this machine's name is not a loopback address, and cannot be changed")
    return renamed


@pytest.fixture
def launch(photos):
    prefix = on_loopback()
    started = []

    def launch(run, *flags, second=()):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "rootleaf", "train", "--config=tiny", f"--data={photos}"]
        command += [f"--workdir={run}", f"--coordinator=127.0.0.1:{port}", *flags]
        command += [f"--config.{name}={value}" for name, value in SETTINGS.items()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        for process in ["--process=0/2"], ["--process=1/2", *second]:
            started.append(subprocess.Popen([*prefix, *command, *process], **pipes))
        return started[-2:]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def ends(processes):
    outputs = [process.communicate(timeout=200) for process in processes]
    return [process.returncode for process in processes], outputs


def wait_for_epoch(leader, epoch):
    seen = []
    for line in leader.stderr:
        seen.append(line)
        if line.startswith(f"Epoch {epoch}"):
            return
    raise AssertionError("".join(seen))


def test_two_processes_agree_with_one_and_take_over_its_run(launch, photos, tmp_path):
    for steps in 2, 7:
        rootleaf.train("tiny", photos, tmp_path / str(steps), max_steps=steps, **SETTINGS)
    statuses, (leader, follower) = ends(launch(tmp_path / "2", "--config.max_steps=7"))
    assert statuses == [0, 0], leader[1] + follower[1]
    assert leader[0].startswith("class")
    assert "Resuming from step 2" in leader[1]
    assert (follower[0], "Epoch" in follower[1]) == ("", False)

    two, one = tmp_path / "2", tmp_path / "7"
    assert_trees(weights(two), weights(one), atol=2e-4, rtol=1e-4)
    for ours, theirs in zip(metrics(two), metrics(one), strict=True):
        assert (ours["step"], ours["loss"]) == (theirs["step"], pytest.approx(theirs["loss"], 1e-4))
    ours, theirs = (json.loads((run / "eval.json").read_text()) for run in (two, one))
    assert (ours["count"], ours["per_class"]) == (15, theirs["per_class"])
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-3)
    assert (two / "report.html").exists()


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_is_killed_the_other_exits_and_one_goes_on(launch, photos, tmp_path, victim):
    flags = "--config.epochs=1000000", "--config.checkpoint_every_seconds=0"
    processes = launch(tmp_path, *flags)
    wait_for_epoch(processes[0], 2)
    processes[victim].kill()
    statuses, _ = ends(processes)
    assert all(statuses)
    stop = RunFolder(tmp_path).checkpoints.latest_step() + 3
    assert rootleaf.train("tiny", photos, tmp_path, epochs=10**6, max_steps=stop, **SETTINGS)
    steps = [point["step"] for point in metrics(tmp_path)]
    assert steps == sorted({1, 2, 3, 5, *range(6, stop, 6), stop} | {10, 20, 50} & {*range(stop)})


def test_a_signal_to_either_saves_and_stops_both(launch, tmp_path):
    processes = launch(tmp_path, "--config.epochs=1000000")
    wait_for_epoch(processes[0], 1)
    processes[1].send_signal(signal.SIGTERM)
    statuses, (leader, _) = ends(processes)
    assert statuses == [143, 143]
    assert f"Saved at step {RunFolder(tmp_path).checkpoints.latest_step():,}" in leader[1]


def test_hosts_that_differ_both_stop(launch, tmp_path):
    statuses, (_, follower) = ends(launch(tmp_path / "run", second=["--config.seed=1"]))
    assert all(statuses)
    assert "differs from the first in seed" in follower[1]


@pytest.mark.parametrize("flags", ["--process=0/2", "--coordinator=127.0.0.1:1 --process=2/2"])
def test_incomplete_flags_connect_to_nothing(flags, capsys):
    assert cli("train", "--config=tiny", *flags.split()) == 2
    assert "--coordinator=HOST:PORT with --process=I/N" in capsys.readouterr().err
