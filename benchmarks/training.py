"""Our speed beside tuned PyTorch's and Keras's, taken in turns, on a CPU or a GPU.

python benchmarks/training.py --peer_python=PYTHON [WORK ...]

Ours is the real `rootleaf train`, with its augmentation, read from its own log. The first two
fifths of its steps are left out. `predict` is `Model.probabilities` with ResNet-50.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from generated import generate, measure

# The batch, and the steps on a CPU.
WORK = {
    "simple_cnn_table2": (32, 250),
    "resnet20": (32, 125),
    "resnet164": (32, 20),
    "resvgg16": (16, 5),
    "resnet50": (16, 20),
    "leaf": (64, 20),
    "predict": (8, 10),
}
WITH_KERAS = ("simple_cnn_table2", "resnet20")
ON_GPU = bool(shutil.which("nvidia-smi"))
LEAF = """from rootleaf.configs import hierarchy_10k
def get_config():
    config = hierarchy_10k.get_config()
    config.hierarchy.kind, config.model, config.pretrain.targets = "flat", config.leaves.model, ""
    return config
"""
TRAIN = """import sys, rootleaf
recipe, data, workdir, steps, precision = sys.argv[1:]
rootleaf.train(recipe, data, workdir, max_steps=int(steps), precision=precision,
               split={"validation_fraction": 0.0}, report=False)
"""
PREDICT = """import sys, time, numpy, rootleaf
model = rootleaf.load(sys.argv[1])
images = numpy.random.randint(256, size=(int(sys.argv[2]), 224, 224, 3), dtype="uint8")
model.probabilities(images)
start = time.perf_counter()
model.probabilities(images)
print(len(images) / (time.perf_counter() - start))
"""

Turn = dict[str, float]  # images per second, by contender


def numbers(*command: object) -> list[float]:
    return [float(word) for word in subprocess.check_output([*map(str, command)]).split()]


def settings(steps: int, precision: str) -> list[str]:
    fields = f"max_steps={steps} precision={precision} split.validation_fraction=0 report=false"
    return [f"--config.{field}" for field in fields.split()]


def logged_rate(run: Path, steps: int) -> float:
    points = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    spans = [(a, b) for a, b in itertools.pairwise(points) if a["step"] >= steps * 2 // 5]
    rates = [b["images_per_second"] for _, b in spans]
    return statistics.harmonic_mean(rates, [b["step"] - a["step"] for a, b in spans])


def train(name: str, steps: int, precision: str, folder: Path, in_python: bool = False) -> Path:
    """Train in a new process, by the command line or by `rootleaf.train`. Return the run folder."""
    recipe = name
    if name == "leaf":
        recipe = str(folder / "leaf.py")
        Path(recipe).write_text(LEAF)
    small_images = WORK[name][0] == 32
    each = 800 if small_images or steps > WORK[name][1] else 20
    data, run = generate(folder / f"{each}", "abcdefghij", each), folder / name
    shutil.rmtree(run, ignore_errors=True)
    if in_python:
        command = [sys.executable, "-c", TRAIN, recipe, data, run, str(steps), precision]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    else:
        where = f"--data={data}", f"--workdir={run}"
        measure("train", f"--config={recipe}", *where, *settings(steps, precision))
    return run


def five_seeds(precision: str, folder: Path) -> dict[str, float]:
    """Return the seconds of whole commands, with their programs already compiled."""

    def seconds(steps: int, *flags: str) -> float:
        with tempfile.TemporaryDirectory() as run:
            where = f"--data={generate(folder / '800', 'abcdefghij', 800)}", f"--workdir={run}"
            words = "train", "--config=resnet20", "--seeds=0,1,2,3,4", *where, *flags
            return measure(*words, *settings(steps, precision))[0]

    seconds(1)
    seconds(1, "--together")
    return {"in turn": seconds(20_000), "together": seconds(20_000, "--together")}


def batch_and_steps(name: str, flags: argparse.Namespace) -> tuple[int, int]:
    batch, steps = WORK[name]
    if name == "predict" and ON_GPU:
        batch = 64
    return batch, steps * flags.longer


def time_ours(name: str, flags: argparse.Namespace, folder: Path) -> Turn:
    batch, steps = batch_and_steps(name, flags)
    if name == "predict":
        run = folder / "resnet50"
        if not run.exists():
            train("resnet50", 1, flags.precision, folder)
        return {"ours": numbers(sys.executable, "-c", PREDICT, run, batch * steps)[0]}
    turn = {"ours": logged_rate(train(name, steps, flags.precision, folder), steps)}
    if flags.python:
        run = train(name, steps, flags.precision, folder, in_python=True)
        turn["ours in Python"] = logged_rate(run, steps)
    return turn


def peer_precisions(name: str, precision: str, earlier: list[Turn]) -> list[str]:
    if precision != "auto":
        return ["float32" if name == "predict" else precision]  # as ours predicts
    if not ON_GPU and "bf16" not in Path("/proc/cpuinfo").read_text():
        return ["float32"]  # PyTorch's emulated bfloat16 is over ten times slower
    both = ["float32", "bfloat16"]
    if not earlier:
        return both
    # To save time, a precision that was far behind in the first turn is not run again.
    return [p for p in both if earlier[0][f"PyTorch {p}"] > 0.6 * earlier[0]["PyTorch"]]


def time_peers(name: str, flags: argparse.Namespace, earlier: list[Turn]) -> Turn:
    batch, steps = batch_and_steps(name, flags)
    steps = steps * 2 // 5

    def peer(script: str, *words: object) -> list[float]:
        return numbers(flags.peer_python, Path(__file__).with_name(script), name, *words)

    turn = {"PyTorch": 0.0}
    for precision in peer_precisions(name, flags.precision, earlier):
        rate, gflop_per_image, peak_gflops = peer("peer_torch.py", batch, steps, precision)
        if flags.precision == "auto":
            turn[f"PyTorch {precision}"] = rate
        if rate > turn["PyTorch"]:
            turn |= {"PyTorch": rate, "limit": peak_gflops / gflop_per_image}
    if ON_GPU:
        turn["plain PyTorch"] = peer("peer_torch.py", batch, steps, "float32", "plain")[0]
    if name in WITH_KERAS and flags.precision == "float32" and not flags.no_keras:
        turn["Keras"] = peer("peer_keras.py", steps)[0]
    return turn


def summarise(turns: list[Turn]) -> Turn:
    """Return each contender's median, and the highest limit."""
    summary = {}
    for who in turns[0]:
        rates = [turn[who] for turn in turns if who in turn]
        summary[who] = max(rates) if who == "limit" else statistics.median(rates)
    return summary


def describe(name: str, turns: list[Turn]) -> str:
    others = summarise(turns)
    ours = others.pop("ours")
    parts = [f"{name}: {ours:,.1f} images/s"]
    parts += [f"{who} {rate:,.1f} ({ours / rate:.2f}x)" for who, rate in others.items()]
    if "PyTorch" in others:
        parts.append("by turn " + ", ".join(f"{t['ours'] / t['PyTorch']:.2f}" for t in turns))
    return "; ".join(parts)


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("work", nargs="*", default=[*WORK], help=", ".join(WORK))
    add("--peer_python", help="with torchvision, and for Keras with keras, jax and scipy")
    add(
        "--precision",
        choices=("float32", "bfloat16", "auto"),
        default="bfloat16" if ON_GPU else "float32",
        help="auto is our default, beside the faster of PyTorch's two",
    )
    add("--turns", type=int, default=3)
    add("--longer", type=int, default=20 if ON_GPU else 1, help="times as many steps as on a CPU")
    add("--python", action="store_true", help="also train through rootleaf.train")
    add("--no_keras", action="store_true")
    add("--no_seeds", action="store_true", help="on a GPU, do not time five seeds together")
    add("--output", type=Path, help="a JSON file for the figures, rewritten after each turn")
    flags = parser.parse_args()
    if unknown := set(flags.work) - set(WORK):
        parser.error(f"there is no work called {', '.join(sorted(unknown))}")
    return flags


def main() -> None:
    flags = parse_flags()
    figures: dict[str, Any] = {"precision": flags.precision, "images_per_second": {}}

    def save() -> None:
        if flags.output:
            flags.output.write_text(json.dumps(figures, indent=1) + "\n")

    def record(name: str, turns: list[Turn]) -> None:
        figures["images_per_second"][name] = {"summary": summarise(turns), "turns": turns}
        save()

    save()
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.work:
            turns: list[Turn] = []
            for _ in range(flags.turns):
                turn = time_ours(name, flags, Path(folder))
                if flags.peer_python:
                    record(name, [*turns, turn])  # a peer can take minutes to compile
                    turn |= time_peers(name, flags, turns)
                turns.append(turn)
                record(name, turns)
            print(describe(name, turns), flush=True)
        if ON_GPU and "resnet20" in flags.work and not flags.no_seeds:
            seconds = figures["five_seeds_seconds"] = five_seeds(flags.precision, Path(folder))
            save()
            print("five seeds: {together:.0f} s; in turn {in turn:.0f} s".format_map(seconds))


if __name__ == "__main__":
    main()
