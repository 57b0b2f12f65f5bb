"""The input path on a folder of class folders: input_path.py --data=FOLDER --peer_python=PYTHON

It prepares and streams a tenth of the images and then all of them, each in a new process with an
empty cache, and times torchvision's ImageFolder loader on the same files and cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE, BATCH = 224, 16


def measure(data: str) -> dict[str, float]:
    import jax
    import psutil

    from rootleaf.input_pipeline.batching import Feed, Layout
    from rootleaf.input_pipeline.dataset import load_dataset
    from rootleaf.settings.loading import load_recipe

    settings = {"image_size": SIZE, "split.validation_fraction": 0}
    config = load_recipe("finetune", settings).config
    psutil.cpu_percent()
    start = time.perf_counter()
    dataset = load_dataset(data, config)
    prepare_seconds, busy = time.perf_counter() - start, psutil.cpu_percent()

    layout = Layout(BATCH, block_steps=3)
    feed = Feed(dataset, layout, 0, resident=False, threads=os.cpu_count())
    blocks = range(feed.steps_per_epoch // layout.block_steps)
    process, peak = psutil.Process(), 0
    for epoch in range(3):  # the last is timed
        start = time.perf_counter()
        first = epoch * feed.steps_per_epoch
        for block, _ in feed.blocks(first, first + len(blocks) * layout.block_steps):
            jax.block_until_ready(block)
            peak = max(peak, process.memory_info().rss)
    return {
        "images": len(dataset.samples),
        "prepare_seconds": round(prepare_seconds, 2),
        "cores_busy_percent": busy,
        "peak_mb": round(peak / 1e6),
        "images_per_second": round(len(blocks) * 3 * BATCH / (time.perf_counter() - start)),
    }


def measure_peer(data: str) -> dict[str, float]:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    # uint8 out and no augmentation, as ours; the best of three worker counts.
    transform = transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.PILToTensor()])
    folder, rates = datasets.ImageFolder(data, transform), []
    for workers in 0, os.cpu_count(), 2 * os.cpu_count():
        loader = DataLoader(
            folder, BATCH, True, num_workers=workers, persistent_workers=workers > 0
        )
        for _ in range(2):  # the last is timed
            start = time.perf_counter()
            count = sum(len(labels) for _, labels in loader)
        rates.append(count / (time.perf_counter() - start))
    return {"images_per_second": round(max(rates))}


def in_new_process(python: str, role: str, data: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [python, __file__, f"--data={data}", f"--role={role}"]
        result = subprocess.check_output(command, env=os.environ | {"ROOTLEAF_CACHE": cache})
    print(role, result.decode(), end="", flush=True)
    return json.loads(result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer_python", help="an environment with torchvision")
    parser.add_argument("--role", choices=("ours", "peer"), help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.role:
        print(json.dumps((measure if flags.role == "ours" else measure_peer)(str(flags.data))))
        sys.exit()

    with tempfile.TemporaryDirectory() as tenth:
        for path in sorted(flags.data.resolve().glob("*/*"))[::10]:
            Path(tenth, path.parent.name).mkdir(exist_ok=True)
            Path(tenth, path.parent.name, path.name).symlink_to(path)
        in_new_process(sys.executable, "ours", Path(tenth))
    ours = in_new_process(sys.executable, "ours", flags.data)
    if flags.peer_python:
        peer = in_new_process(flags.peer_python, "peer", flags.data)
        print(f"ratio {ours['images_per_second'] / peer['images_per_second']:.1f}")
