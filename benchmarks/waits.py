"""What users wait for, apart from training: waits.py [--images=FOLDER RUN ...]

With runs, it gives only their size, and their speed on a folder of class folders.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from generated import generate, measure

import rootleaf


def show(title: str, *words: object) -> None:
    print(f"{title}: {measure(*words)[0]:.2f} s", flush=True)


def commands(folder: Path) -> None:
    os.environ["ROOTLEAF_CACHE"] = str(folder / "cache")
    few = generate(folder / "few", "abcdefghij", 4, side=32)
    many = generate(folder / "many", "abcdefghij", 1000, side=32)
    show("--help", "--help")
    first_step = "max_steps=1", "report=false", "split.validation_fraction=0"
    flags = "--config=resnet164", f"--data={few}", *(f"--config.{field}" for field in first_step)
    for cache in "cold", "warm":
        show(f"resnet164, one step, {cache}", "train", f"--workdir={folder / cache}", *flags)
    run = f"--workdir={folder / 'resnet20'}"
    show(
        "resnet20, one epoch, cold",
        "train",
        "--config=resnet20",
        f"--data={few}",
        run,
        "--config.epochs=1",
    )
    for cache in "cold", "warm":
        show(f"predict one image, {cache}", "predict", run, few / "a/0.png")
    show("predict 10,000 images", "predict", run, many)
    show("eval on 10,000 new images, with the report", "eval", run, f"--data={many}")

    model, paths = rootleaf.load(folder / "resnet20"), sorted(many.glob("*/*.png"))
    for some in paths[:1], paths:
        model.predict(some[:1000])
        start = time.perf_counter()
        model.predict(some)
        print(f"Model.predict, {len(some):,} images: {time.perf_counter() - start:.4f} s")


def prediction(run: str, images: Path) -> None:
    model = rootleaf.load(run)
    paths = np.random.default_rng(0).permutation(sorted(images.glob("*/*.*")))[:4096]
    pixels, rates = [model.decoder(path) for path in paths], []
    for top_k in 1, 5:
        model.predict(pixels[:1024], top_k)
        start = time.perf_counter()
        model.predict(pixels, top_k)
        rates.append(f"top-{top_k} {len(pixels) / (time.perf_counter() - start):,.0f} images/s")
    print(f"{run}: {model.networks.weight_bytes / 1e6:.2f} MB, {', '.join(rates)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--images", type=Path)
    flags = parser.parse_args()
    for run in flags.runs:
        prediction(run, flags.images)
    if not flags.runs:
        with tempfile.TemporaryDirectory() as name:
            commands(Path(name))
