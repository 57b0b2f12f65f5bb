"""A narrow Katole leaf with few labels: with and without CRBMs, and with each kind of pool.

python benchmarks/few_labels.py TRAIN_FOLDER TEST_FOLDER OUT
"""

import argparse
import csv
import itertools
import random
import statistics
from pathlib import Path

from ml_collections import ConfigDict

import rootleaf
from rootleaf.configs import hierarchy_10k

LABELS_PER_CLASS = 50
SEEDS = (0, 1, 2)


def write_manifest(train: Path, test: Path, seed: int, path: Path) -> None:
    rows = [(file, file.parent.name, "test") for file in sorted(test.glob("*/*.jpg"))]
    for folder in sorted(train.iterdir()):
        files = random.Random(seed).sample(sorted(folder.glob("*.jpg")), LABELS_PER_CLASS + 2)
        # Two for validation keep each epoch's score short. Nothing is chosen by them.
        rows += [(file, folder.name, "val" if i < 2 else "train") for i, file in enumerate(files)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])


def leaf_recipe(pooling: str, unlabelled: Path | None) -> ConfigDict:
    config = hierarchy_10k.get_config()
    config.hierarchy.kind, config.model = "flat", config.leaves.model
    config.model.update(width=16, dense_widths=(128, 128), pooling=pooling)
    config.update(image_size=65, epochs=100, batch_size=32)
    config.schedule.update(kind="cosine", warmup_epochs=5.0)
    config.pretrain.update(targets="all" if unlabelled else "", data=str(unlabelled or ""))
    config.pretrain.max_images = 2000
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "out"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    train, test, out = vars(parser.parse_args()).values()
    out.mkdir(parents=True, exist_ok=True)
    for pooling, start in itertools.product(("max", "stochastic"), ("scratch", "pretrained")):
        scores = []
        for seed in SEEDS:
            write_manifest(train, test, seed, manifest := out / f"{seed}.csv")
            config = leaf_recipe(pooling, train if start == "pretrained" else None)
            score = rootleaf.train(config, manifest, out / f"{pooling}-{start}-{seed}", seed=seed)
            scores.append(100 * score.top1)
        print(f"{pooling}, {start}: {statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}")


if __name__ == "__main__":
    main()
