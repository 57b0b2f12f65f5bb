"""Check a GPU or a TPU against the CPU, then time it. It takes at most ten minutes.

python benchmarks/accelerator_check.py [--output=FILE.json]

It trains, resumes, scores and exports on generated images, each in a new process. The file is
rewritten after each check. The exit status is 1 unless every check that was made agreed.
"""

import argparse
import importlib.util
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from generated import generate
from PIL import Image

STEPS, INTERRUPTED_AT = 20, 10
# Training multiplies in bfloat16 or TF32 on an accelerator, so each product is off by up to 0.4%.
# The first loss shows just that. Later ones drift apart as the updates differ, but by far less
# than the loss falls. Both tolerances are shares of the CPU's first loss.
FIRST_LOSS_TOLERANCE, LATER_LOSS_TOLERANCE = 0.02, 0.1
# Scores and exports are float32 everywhere, so only the order of sums differs. This bounds the
# logarithm of a probability, in which products of reduced precision would show.
SCORE_TOLERANCE = 1e-3
SMALLEST_PROBABILITY = 1e-20  # accelerators flush the tiniest numbers to zero
PACKAGES = "rootleaf jax jaxlib jax-cuda12-plugin libtpu flax optax onnxruntime torch"

DESCRIBE = """import importlib.metadata, json, platform, sys, jax
installed = {package.name: package.version for package in importlib.metadata.distributions()}
versions = {name: installed.get(name) for name in sys.argv[1].split()}
devices = [device.device_kind for device in jax.devices()]
print(json.dumps({"platform": jax.default_backend(), "devices": devices,
                  "versions": versions | {"python": platform.python_version()}}))
"""
SCORE = """import json, sys, numpy, rootleaf
run, images = sys.argv[1], numpy.load(sys.argv[2])
score = rootleaf.evaluate(run)
print(json.dumps({"count": score.count, "top1": score.top1, "loss": score.loss,
                  "probabilities": rootleaf.load(run).probabilities(images).tolist()}))
"""
RUN_STABLEHLO = """import json, pathlib, sys, jax.export, numpy
model = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
print(json.dumps(model.call(numpy.load(sys.argv[2]))["probabilities"].tolist()))
"""
RUN_ONNX = """import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
print(json.dumps(session.run(None, {"images": numpy.load(sys.argv[2])})[0].tolist()))
"""

Differences = dict[str, tuple[float, float]]  # what was compared: its difference and tolerance


class CommandFailed(Exception):
    pass


def log_difference(probabilities: Any, expected: Any) -> float:
    logs = np.log(np.maximum([probabilities, expected], SMALLEST_PROBABILITY))
    return float(np.abs(logs[0] - logs[1]).max())


def blends(data: Path, side: int) -> np.ndarray:
    """Mix pairs of classes. Of one class, or of noise, a network is too sure for errors to show."""
    paths = sorted(data.glob("*/0.png"))
    images = [Image.open(path).resize((side, side), Image.Resampling.BILINEAR) for path in paths]
    return np.array([Image.blend(a, b, 0.5) for a, b in itertools.combinations(images, 2)])


def log_points(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def loss_differences(name: str, run: Path, reference: Path) -> Differences:
    losses, expected = (np.array([p["loss"] for p in log_points(r)]) for r in (run, reference))
    if len(losses) != len(expected):
        return {f"{name}: log points": (abs(len(losses) - len(expected)), 0)}
    shares = np.abs(losses - expected) / expected[0]
    return {
        f"{name}: first loss": (float(shares[0]), FIRST_LOSS_TOLERANCE),
        f"{name}: later losses": (float(shares[1:].max()), LATER_LOSS_TOLERANCE),
    }


class Checks:
    """Each check returns its differences. `training` comes first: the others use its CPU run."""

    def __init__(self, folder: Path, recipe: str, deadline: float) -> None:
        self.folder, self.recipe, self.deadline = folder, recipe, deadline
        self.data = generate(folder / "data", "abcdefghij", 40)
        self.cpu_run, self.images = folder / "cpu", folder / "images.npy"
        self.cpu_probabilities: Any = None

    def python(self, *words: object, on_cpu: bool = False) -> str:
        """Run Python and return its output. This process leaves the accelerator free for it."""
        env = os.environ | {"TMPDIR": str(self.folder)}
        if on_cpu:
            env["JAX_PLATFORMS"] = "cpu"
        command = [sys.executable, *map(str, words)]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, env=env, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as child:
            try:
                output, errors = child.communicate(timeout=self.deadline - time.monotonic())
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(child.pid, signal.SIGKILL)  # with the processes that it started
                raise
        if child.returncode:
            raise CommandFailed(f"exit status {child.returncode}: {errors[-2000:]}")
        return output

    def train(
        self, name: str, steps: int = STEPS, precision: str = "float32", on_cpu: bool = False
    ) -> Path:
        run = self.folder / name
        fields = f"max_steps={steps} precision={precision} log_every_steps=1 report=false"
        flags = [f"--config={self.recipe}", f"--data={self.data}", f"--workdir={run}"]
        flags += [f"--config.{field}" for field in fields.split()]
        self.python("-m", "rootleaf", "train", *flags, on_cpu=on_cpu)
        return run

    def training(self) -> Differences:
        points = log_points(self.train("cpu", on_cpu=True))
        # If the loss hardly fell, a device that learned nothing would pass.
        left = points[-1]["loss"] / points[0]["loss"]
        differences = {"the CPU's last loss over its first": (left, 0.7)}
        for precision in ("float32", "auto"):
            run = self.train(precision, precision=precision)
            differences |= loss_differences(f"precision={precision}", run, self.cpu_run)
        return differences

    def resuming(self) -> Differences:
        before = log_points(self.train("resumed", INTERRUPTED_AT))
        shutil.copytree(self.folder / "resumed", self.folder / "moved to the CPU")
        differences: Differences = {}
        for run in (self.train("resumed"), self.train("moved to the CPU", on_cpu=True)):
            differences |= loss_differences(run.name, run, self.cpu_run)
            # A run that began again would have the same losses, but other timings.
            pairs = zip(before, log_points(run), strict=False)
            repeated = sum(a["images_per_second"] != b["images_per_second"] for a, b in pairs)
            differences[f"{run.name}: steps trained twice"] = (repeated, 0)
        return differences

    def scoring(self) -> Differences:
        side = json.loads((self.cpu_run / "run.json").read_text())["config"]["image_size"]
        np.save(self.images, blends(self.data, side))
        cpu = json.loads(self.python("-c", SCORE, self.cpu_run, self.images, on_cpu=True))
        self.cpu_probabilities = cpu["probabilities"]
        device = json.loads(self.python("-c", SCORE, self.cpu_run, self.images))
        predicted = log_difference(device["probabilities"], cpu["probabilities"])
        too_small = float(np.mean(np.less(cpu["probabilities"], SMALLEST_PROBABILITY)))
        return {
            "the share of the CPU's probabilities too small to compare": (too_small, 0.5),
            "images scored": (abs(device["count"] - cpu["count"]), 0),
            # One image may be a tie.
            "images right": (round(abs(device["top1"] - cpu["top1"]) * cpu["count"]), 1),
            "loss": (abs(device["loss"] - cpu["loss"]), SCORE_TOLERANCE),
            "log probabilities": (predicted, SCORE_TOLERANCE),
        }

    def export(self, name: str) -> Path:
        if self.cpu_probabilities is None:
            raise CommandFailed("the CPU gave no probabilities to compare with")
        path = self.folder / name
        self.python("-m", "rootleaf", "export", f"--workdir={self.cpu_run}", f"--output={path}")
        return path

    def run_export(self, code: str, path: Path, on_cpu: bool) -> tuple[float, float]:
        probabilities = json.loads(self.python("-c", code, path, self.images, on_cpu=on_cpu))
        return log_difference(probabilities, self.cpu_probabilities), SCORE_TOLERANCE

    def stablehlo(self) -> Differences:
        path = self.export("model.stablehlo")
        return {
            "log probabilities on the device": self.run_export(RUN_STABLEHLO, path, on_cpu=False),
            "log probabilities on the CPU": self.run_export(RUN_STABLEHLO, path, on_cpu=True),
        }

    def onnx(self) -> Differences:
        path = self.export("model.onnx")
        return {"log probabilities": self.run_export(RUN_ONNX, path, on_cpu=True)}


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def run_check(checks: Checks, name: str) -> dict[str, Any]:
    if name == "onnx" and not installed("onnx", "onnxruntime"):
        return {"verdict": "skipped", "reason": "it needs: pip install onnx onnxruntime"}
    try:
        differences = getattr(checks, name)()
    except subprocess.TimeoutExpired:
        return {"verdict": "unfinished", "reason": "the time ran out; give more --minutes"}
    except (CommandFailed, OSError) as error:
        return {"verdict": "failed", "reason": str(error)}
    figures = {key: {"found": a, "at_most": b} for key, (a, b) in differences.items()}
    beyond = [f"{key} {a:.2g} > {b}" for key, (a, b) in differences.items() if not a <= b]
    if beyond:
        return {"verdict": "disagrees", "reason": "; ".join(beyond), "figures": figures}
    return {"verdict": "agrees", "figures": figures}


def time_recipe(checks: Checks, name: str, platform: str, peer: str | None) -> dict[str, Any]:
    """Return images per second with default settings, from training.py."""
    output = checks.folder / f"{name}.json"
    flags = ["--precision=auto", "--turns=1", "--no_keras", "--no_seeds", f"--output={output}"]
    flags.append("--longer=1" if platform == "cpu" else "--longer=20")
    if peer:
        flags.append(f"--peer_python={peer}")
    result = {}
    try:
        checks.python(Path(__file__).with_name("training.py"), name, *flags)
    except subprocess.TimeoutExpired:
        result["unfinished"] = "the time ran out"
    except CommandFailed as error:
        result["failed"] = str(error)
    if output.exists():  # it has our figure even if the peer's is missing
        rates = json.loads(output.read_text())["images_per_second"]
        result |= rates.get(name, {}).get("summary", {})
    return result


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("accelerator_check.json"))
    add("--minutes", type=float, default=10)
    add("--recipe", default="resnet20", help="the one that is checked; tiny is the quickest")
    add(
        "--time",
        nargs="*",
        default=["resnet20", "simple_cnn_table2", "resnet164", "resnet50", "resvgg16"],
        help="rows of training.py, timed in this order while there is time",
    )
    add("--peer_python", help="with torch and torchvision (default: this one, if it has them)")
    add("--allow_cpu", action="store_true", help="try the script with no accelerator")
    return parser.parse_args()


def main(flags: argparse.Namespace, folder: Path) -> int:
    checks = Checks(folder, flags.recipe, time.monotonic() + 60 * flags.minutes)
    report = json.loads(checks.python("-c", DESCRIBE, PACKAGES))
    if report["platform"] == "cpu" and not flags.allow_cpu:
        print("JAX finds no accelerator. To try this script without one, add --allow_cpu.")
        return 2
    names = "training", "resuming", "scoring", "stablehlo", "onnx"
    report["recipe"] = flags.recipe
    report["checks"] = {name: {"verdict": "unfinished"} for name in names}
    report["images_per_second"] = {}

    def save(news: str) -> None:
        flags.output.write_text(json.dumps(report, indent=1) + "\n")
        print(news, flush=True)

    save(f"Checking {', '.join(report['devices'])} against the CPU, into {flags.output}")
    for name in names:
        result = report["checks"][name] = run_check(checks, name)
        save(f"{name}: {result['verdict']}. {result.get('reason', '')}".strip())

    peer = flags.peer_python
    # Beside a TPU, PyTorch would run on the host's CPU.
    if not peer and report["platform"] != "tpu" and installed("torch", "torchvision"):
        peer = sys.executable
    for name in flags.time:
        rates = time_recipe(checks, name, report["platform"], peer)
        report["images_per_second"][name] = rates
        save(f"{name}, images/s: {rates}")
    verdicts = {result["verdict"] for result in report["checks"].values()}
    return 0 if verdicts <= {"agrees", "skipped"} else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parse_flags(), Path(temporary)))
