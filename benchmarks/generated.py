"""Generated images, and measuring a command, for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image


def generate(folder: Path, classes: Iterable[str], each: int, side: int = 4) -> Path:
    if not folder.exists():
        rng = np.random.default_rng(0)
        for name in classes:
            (folder / name).mkdir(parents=True)
            pattern = rng.integers(20, 236, (side, side, 3))
            for i in range(each):
                pixels = (pattern + rng.integers(-20, 20, pattern.shape)).astype(np.uint8)
                Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return folder


def measure(*words: object) -> tuple[float, float]:
    """Run `rootleaf WORDS`, and return its seconds and its peak memory in GB."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "rootleaf", *map(str, words)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
