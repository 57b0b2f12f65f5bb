"""Peak memory of a run, and of ten times its length, with frequent checkpoints."""

import tempfile
from pathlib import Path

from generated import generate, measure

from rootleaf.configs import quickstart

EPOCHS = quickstart.get_config().epochs


def compare(recipe: str, length: str, usual: int, fields: str, *data: str) -> None:
    peaks = []
    for times in 1, 1, 10:  # the first only fills the caches, since compiling would set the peak
        flags = [f"--config.{f}" for f in f"{length}={times * usual} report=false {fields}".split()]
        with tempfile.TemporaryDirectory() as run:
            _, peak = measure("train", f"--config={recipe}", f"--workdir={run}", *data, *flags)
        peaks.append(peak)
    print(f"{recipe}, {fields}: {length}={usual} {peaks[1]:.2f} GB; ten times {peaks[2]:.2f} GB")


for residence in "device", "stream":
    compare("quickstart", "epochs", EPOCHS, f"residence={residence} checkpoint_every_seconds=1")
with tempfile.TemporaryDirectory() as folder:
    images = generate(Path(folder) / "images", "abcdefghij", 100)
    compare("resnet56", "max_steps", 30, "checkpoint_every_seconds=5", f"--data={images}")
