"""Kill real training processes at random moments, and compare each run with an unbroken one.

    python tests/soak.py [KILLS] [SEED]

A kill waits for a random one of the files that a run writes to appear or grow, and then for a
random few milliseconds. So kills land in the cache, in steps, in saves and between networks.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import assert_trees, metrics, weights, without_speed, write_photos

COLOURS = {f"{g}/{c}": (60 * g, 200 - 60 * g, 60 + 120 * c) for g in range(3) for c in range(2)}
COMMON = ["batch_size=8", "epochs=3", "checkpoint_every_seconds=0.05", "report=false"]
RECIPES = {
    "flat": ["tiny", "levels=2", "max_steps=25"],
    "hierarchy": ["hierarchy_tiny", "image_size=8", "pretrain.targets=3", "pretrain.epochs=3"],
}
KILLS_PER_RUN = 5


def start(kind, data, folder, compiled):
    recipe, *fields = RECIPES[kind]
    command = [sys.executable, "-m", "rootleaf", "train", f"--config={recipe}", f"--data={data}"]
    command += [f"--workdir={folder / 'run'}", *(f"--config.{f}" for f in COMMON + fields)]
    cache = folder / "cache"  # a run's own images, and every run's compiled programs
    if not cache.exists():
        cache.mkdir(parents=True)
        (cache / "compiled").symlink_to(compiled)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | {"ROOTLEAF_CACHE": str(cache)}, **pipes)


def activity(folder):
    """Return what changes whenever the run writes. Files come and go while we look."""
    found = []
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                found.append((parent, name, Path(parent, name).stat().st_size))
            except FileNotFoundError:
                continue
    return found


def watch(process, folder, changes):
    """Wait for that many changes, or for the end. Return how many there were."""
    seen, before = 0, activity(folder)
    while seen < changes and process.poll() is None:
        time.sleep(0.004)
        now = activity(folder)
        seen, before = seen + (now != before), now
    return seen


def finish(process):
    message = process.communicate()[1].decode()
    assert process.returncode == 0, message
    assert "warning" not in message.lower(), message


def assert_same(a, b):
    networks = sorted(path.parent.relative_to(b) for path in b.rglob("metrics.jsonl"))
    assert networks == sorted(path.parent.relative_to(a) for path in a.rglob("metrics.jsonl"))
    for network in networks:
        assert_trees(weights(a / network), weights(b / network))
        assert without_speed(metrics(a / network)) == without_speed(metrics(b / network))
    assert (a / "eval.json").read_bytes() == (b / "eval.json").read_bytes()


def soak(folder, kills, seed, kinds=tuple(RECIPES)):
    rng, data = random.Random(seed), write_photos(folder / "data", {"train": 12, "val": 3}, COLOURS)
    (compiled := folder / "compiled").mkdir()
    changes = {}
    for kind in kinds:
        process = start(kind, data, folder / kind, compiled)
        changes[kind] = watch(process, folder / kind, 10**9)
        finish(process)
    done = runs = 0
    while done < kills:
        kind, own = kinds[runs % len(kinds)], folder / f"broken{runs}"
        for _ in range(min(KILLS_PER_RUN, kills - done)):
            process = start(kind, data, own, compiled)
            watch(process, own, rng.randint(1, 2 * changes[kind] // KILLS_PER_RUN))
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            message = process.communicate()[1].decode()
            assert process.returncode in (0, -9), message
            if not process.returncode:
                break
            done += 1
        finish(start(kind, data, own, compiled))
        assert_same(own / "run", folder / kind / "run")
        runs += 1
        print(f"{done} kills in {runs} runs: each equals the unbroken run", flush=True)


if __name__ == "__main__":
    kills, seed = [*map(int, sys.argv[1:]), *[50, 0][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as name:
        soak(Path(name), kills, seed)
