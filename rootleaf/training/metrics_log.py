"""metrics.jsonl and the TensorBoard curves."""

import dataclasses
import json
import math
import time
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rootleaf.errors import UserError
from rootleaf.training.evaluation import Evaluation
from rootleaf.training.step import History

_EARLY_POINTS = (1, 2, 3, 5, 10, 20, 50)


@dataclasses.dataclass
class Tally:
    """Saved with each checkpoint, so a resumed run logs what an unbroken one would."""

    step: int = 0
    last_point: int = 0
    loss_since_point: float = 0.0
    epoch_loss: float = 0.0
    epoch_correct: float = 0.0
    lines: int = 0
    micro_batches: int = 1  # with BatchNorm, this is part of the run
    cut_short: str = ""  # as in the `Start` that it began from


def open_after(path: Path, lines: int) -> BinaryIO:
    """Open a log to append, dropping what followed its checkpoint: those steps are taken again."""
    file = path.open("a+b")
    file.seek(0)
    file.truncate(sum(len(file.readline()) for _ in range(lines)))
    return file


class MetricsLog:
    def __init__(
        self,
        path: Path,
        curves: Path,
        tally: Tally,
        *,
        batch_size: int,
        steps_per_epoch: int,
        every_steps: int,
    ) -> None:
        from tensorboardX import SummaryWriter

        self.tally, self._every = tally, every_steps
        self._batch_size, self._per_epoch = batch_size, steps_per_epoch
        self._rate = 0.0
        self._norms: dict[str, float] = {}
        self.last: dict[str, float] = {}
        self._file = open_after(path, tally.lines)
        self._curves = SummaryWriter(str(curves), purge_step=tally.last_point + 1)
        self._timed_from = time.perf_counter(), tally.step

    def close(self) -> None:
        self._file.close()
        self._curves.close()

    def next_point(self, step: int) -> int:
        """Return the first step after `step` that is logged."""
        periodic = ((step // n + 1) * n for n in (self._every, self._per_epoch))
        return min(*periodic, *(point for point in _EARLY_POINTS if point > step))

    def add(self, history: History, steps: int) -> None:
        tally = self.tally
        self._norms = {layer: float(v[steps - 1]) for layer, v in history.gradient_norms.items()}
        for loss, correct, rate in np.transpose(history[:3])[:steps].tolist():
            tally.step, self._rate = tally.step + 1, rate
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss is {loss} at step {tally.step:,}; any earlier checkpoint is intact. "
                    "Start a new run with a lower optimizer.learning_rate."
                )
            tally.loss_since_point += loss
            tally.epoch_loss += loss
            tally.epoch_correct += correct

    def write_point(self, held_out: Evaluation | None = None) -> dict[str, float]:
        tally, now = self.tally, time.perf_counter()
        then, first_step = self._timed_from
        point = {
            "step": tally.step,
            "epoch": tally.step / self._per_epoch,
            "loss": tally.loss_since_point / ((tally.step - tally.last_point) * self._batch_size),
            "learning_rate": self._rate,
            "images_per_second": (tally.step - first_step) * self._batch_size / (now - then),
        }
        if tally.step % self._per_epoch == 0:
            images = self._per_epoch * self._batch_size
            point["train_loss"] = tally.epoch_loss / images
            point["train_accuracy"] = tally.epoch_correct / images
            tally.epoch_loss = tally.epoch_correct = 0.0
        if held_out:
            names = "loss", "top1", "top5", "top1_before_reestimation"
            scores = {name: getattr(held_out, name) for name in names}
            point |= {f"{held_out.split}_{k}": v for k, v in scores.items() if v is not None}
        point |= {f"gradient_norm/{layer}": norm for layer, norm in self._norms.items()}

        self._file.write(json.dumps(point).encode() + b"\n")
        self._file.flush()
        for name in point.keys() - {"step", "epoch"}:
            self._curves.add_scalar(name, point[name], tally.step)
        tally.last_point, tally.loss_since_point, tally.lines = tally.step, 0.0, tally.lines + 1
        self._timed_from, self.last = (now, tally.step), point
        return point
