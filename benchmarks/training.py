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
PREDICT = """import sys, time, numpy, rootleaf
model = rootleaf.load(sys.argv[1])
images = numpy.random.randint(256, size=(int(sys.argv[2]), 224, 224, 3), dtype="uint8")
model.probabilities(images)
start = time.perf_counter()
model.probabilities(images)
print(len(images) / (time.perf_counter() - start))
"""


def numbers(*command: object) -> list[float]:
    return [*map(float, subprocess.check_output([*map(str, command)]).split())]


def settings(steps: int, precision: str) -> list[str]:
    fields = f"max_steps={steps} precision={precision} split.validation_fraction=0 report=false"
    return [f"--config.{field}" for field in fields.split()]


def train(name: str, steps: int, precision: str, folder: Path) -> float:
    (leaf := folder / "leaf.py").write_text(LEAF)
    each = 800 if WORK[name][0] == 32 or ON_GPU else 20
    data, run = generate(folder / f"{each}", "abcdefghij", each), folder / name
    shutil.rmtree(run, ignore_errors=True)
    recipe = leaf if name == "leaf" else name
    measure(
        "train",
        f"--config={recipe}",
        f"--data={data}",
        f"--workdir={run}",
        *settings(steps, precision),
    )
    points = [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]
    spans = [(a, b) for a, b in itertools.pairwise(points) if a["step"] >= steps * 2 // 5]
    rates = [b["images_per_second"] for _, b in spans]
    return statistics.harmonic_mean(rates, [b["step"] - a["step"] for a, b in spans])


def five_seeds(precision: str, folder: Path) -> str:
    """Whole commands, with their programs already compiled."""

    def seconds(steps: int, *flags: str) -> float:
        with tempfile.TemporaryDirectory() as run:
            where = f"--data={generate(folder / '800', 'abcdefghij', 800)}", f"--workdir={run}"
            words = "train", "--config=resnet20", "--seeds=0,1,2,3,4", *where, *flags
            return measure(*words, *settings(steps, precision))[0]

    ways = (), ("--together",)
    for way in ways:
        seconds(1, *way)
    in_turn, together = (seconds(20_000 if ON_GPU else 20, *way) for way in ways)
    return f"five seeds: {together:.0f} s; in turn {in_turn:.0f} s ({in_turn / together:.2f}x)"


def one_turn(name: str, flags: argparse.Namespace, folder: Path) -> dict[str, float]:
    batch, steps = WORK[name]
    if ON_GPU:
        batch, steps = 64 if name == "predict" else batch, steps * 20
    precision = "float32" if name == "predict" else flags.precision
    if name != "predict":
        ours = train(name, steps, precision, folder)
    else:
        if not (folder / "resnet50").exists():
            train("resnet50", 3, precision, folder)
        (ours,) = numbers(sys.executable, "-c", PREDICT, folder / "resnet50", batch * steps)

    def peer(script: str, *words: object) -> list[float]:
        return numbers(flags.peer_python, Path(__file__).with_name(script), name, *words)

    words = batch, steps * 2 // 5, precision
    torch, gflop, peak = peer("peer_torch.py", *words)
    turn = {"ours": ours, "PyTorch": torch, "limit": peak / gflop}
    if ON_GPU:
        turn["plain PyTorch"] = peer("peer_torch.py", *words, "plain")[0]
    if name in WITH_KERAS and precision == "float32":
        turn["Keras"] = peer("peer_keras.py", words[1])[0]
    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=[*WORK], help=", ".join(WORK))
    parser.add_argument("--peer_python", required=True, help="with torchvision, keras, jax, scipy")
    parser.add_argument("--precision", default="bfloat16" if ON_GPU else "float32")
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.work:
            turns = [one_turn(name, flags, Path(folder)) for _ in range(flags.turns)]
            medians = {who: statistics.median(turn[who] for turn in turns) for who in turns[0]}
            ours, medians["limit"] = medians.pop("ours"), max(turn["limit"] for turn in turns)
            ratios = (f"{who} {rate:,.1f} ({ours / rate:.2f}x)" for who, rate in medians.items())
            each = ", ".join(f"{turn['ours'] / turn['PyTorch']:.2f}" for turn in turns)
            print(f"{name}: {ours:,.1f} images/s; {'; '.join(ratios)}; by turn {each}", flush=True)
        if ON_GPU and "resnet20" in flags.work:
            print(five_seeds(flags.precision, Path(folder)))


if __name__ == "__main__":
    main()
