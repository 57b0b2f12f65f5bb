"""Time and peak memory of a hierarchy with thousands of classes, on generated images.

python benchmarks/hierarchy_scale.py GROUPS.csv OUT [small] [paper] [rates]

GROUPS.csv is from `rootleaf taxonomy`. OUT needs 15 GB for the paper's networks.
"""

import csv
import json
import sys
from pathlib import Path

from generated import generate, measure


def show(title: str, *words: object) -> None:
    print("{}: {:.0f} s, {:.2f} GB".format(title, *measure(*words)), flush=True)


def main() -> None:
    groups, out, *parts = sys.argv[1:]
    out, parts = Path(out), parts or ["small", "paper", "rates"]
    with Path(groups).open(newline="") as file:
        classes = [row["class"] for row in csv.DictReader(file)]

    def train(name: str, recipe: str, data: Path, *fields: str) -> str:
        flags = [f"--config.{field}" for field in (f"groups={groups}", *fields)]
        workdir = f"--workdir={out / name}"
        show(f"{name}, train", "train", f"--config={recipe}", f"--data={data}", workdir, *flags)
        return workdir

    no_extras = "split.validation_fraction=0", "pretrain.targets="
    if "small" in parts:
        data = generate(out / "four", classes, 4)
        for kind in "leaves", "shared":
            workdir = train(kind, "hierarchy_tiny", data, "epochs=2", f"hierarchy.kind={kind}")
            show(f"{kind}, eval", "eval", workdir)
            show(f"{kind}, predict", "predict", workdir, generate(out / "one", classes, 1))
    if "paper" in parts:
        data = generate(out / "one", classes, 1)
        workdir = train("paper", "hierarchy_10k", data, "max_steps=1", "batch_size=2", *no_extras)
        # An untrained root rules out no group, so the exact search runs every leaf.
        some = [data / name for name in classes[:16]]
        show("paper, predict", "predict", workdir, "--top_k=5", "--memory_limit_gb=2", *some)
    if "rates" in parts:
        data = generate(out / "many", [*classes[:2], classes[-1]], 128)
        train("rates", "hierarchy_10k", data, "max_steps=3", *no_extras)
        for network in "", "leaves/1":
            last = (out / "rates" / network / "metrics.jsonl").read_text().splitlines()[-1]
            print(f"{network or 'root'}: {json.loads(last)['images_per_second']:.1f} images/s")


if __name__ == "__main__":
    main()
