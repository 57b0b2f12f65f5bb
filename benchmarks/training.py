"""Training speed beside Keras, taken in turns: training.py --data=CIFAR --peer_python=PYTHON

Ours is the real `rootleaf train`, read from its own log. The first 100 steps are left out.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = {"simple_cnn_table2": 600, "resnet20": 300}


def ours(recipe: str, data: str) -> float:
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "rootleaf", "train", f"--config={recipe}"]
        command += [f"--data={data}", f"--workdir={workdir}", f"--config.max_steps={STEPS[recipe]}"]
        subprocess.run(command, check=True, capture_output=True)
        points = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
        return statistics.harmonic_mean(p["images_per_second"] for p in points if p["step"] > 100)


def keras(recipe: str, python: str) -> float:
    script = Path(__file__).with_name("peer_keras.py")
    return float(subprocess.check_output([python, script, recipe, str(STEPS[recipe] - 100)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peer_python", required=True, help="an environment with keras and jax")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    for recipe in STEPS:
        rounds = [
            (ours(recipe, flags.data), keras(recipe, flags.peer_python))
            for _ in range(flags.rounds)
        ]
        a, b = map(statistics.median, zip(*rounds, strict=True))
        each = ", ".join(f"{x / y:.2f}" for x, y in rounds)
        print(f"{recipe}: ours {a:,.0f} images/s, Keras {b:,.0f}, ratio {a / b:.2f} ({each})")
