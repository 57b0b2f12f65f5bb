"""metrics.jsonl and the TensorBoard curves."""

import dataclasses
import json
import math
import os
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
    early_start: str = ""  # the steps of the `Start` that it began from, if that was cut short
    latest: dict[str, float] = dataclasses.field(default_factory=dict)  # for the next point


def open_after(path: Path, lines: int) -> BinaryIO:
    """Open a log to append, dropping what followed its checkpoint: those steps are taken again."""
    file = path.open("a+b")
    file.seek(0)
    file.truncate(sum(len(file.readline()) for _ in range(lines)))
    return file


class Curves:
    """Writes as it is called. SummaryWriter's thread dies on a full disk, and its caller hangs."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        folder.mkdir(exist_ok=True)
        self._writer, self._event = EventsWriter(str(folder / "events")), Event
        # TensorBoard then forgets what an earlier attempt logged from this step on.
        self._write(first_step, session_log={"status": SessionLog.START})

    def _write(self, step: int, **content: object) -> None:
        self._writer.write_event(self._event(step=step, wall_time=time.time(), **content))
        self._writer.flush()

    def add(self, step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()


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
        self.tally, self._every = tally, every_steps
        self._batch_size, self._per_epoch = batch_size, steps_per_epoch
        self.last: dict[str, float] = {}
        self._file = open_after(path, tally.lines)
        self._curves = Curves(curves, tally.last_point + 1)
        self._timed_from = time.perf_counter(), tally.step

    def close(self) -> None:
        self._file.close()
        self._curves.close()

    def sync(self) -> None:
        """A checkpoint counts on the lines before it, so they must reach the disk first."""
        os.fsync(self._file.fileno())

    def next_point(self, step: int) -> int:
        """Return the first step after `step` that is logged."""
        periodic = ((step // n + 1) * n for n in (self._every, self._per_epoch))
        return min(*periodic, *(point for point in _EARLY_POINTS if point > step))

    def add(self, history: History, steps: int) -> None:
        tally = self.tally
        for loss, correct in np.transpose(history[:2])[:steps].tolist():
            tally.step += 1
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss is {loss} at step {tally.step:,}; any earlier checkpoint is intact. "
                    "Start a new run with a lower optimizer.learning_rate."
                )
            tally.loss_since_point += loss
            tally.epoch_loss += loss
            tally.epoch_correct += correct
        norms = {f"gradient_norm/{name}": v for name, v in history.gradient_norms.items()}
        columns = {"learning_rate": history.learning_rate} | norms
        tally.latest = {name: float(values[steps - 1]) for name, values in columns.items()}
        tally.latest["images_per_second"] = self._speed(time.perf_counter())

    def _speed(self, now: float) -> float:
        then, first_step = self._timed_from
        return (self.tally.step - first_step) * self._batch_size / (now - then)

    def write_point(self, held_out: Evaluation | None = None) -> dict[str, float]:
        tally, now = self.tally, time.perf_counter()
        point = {
            "step": tally.step,
            "epoch": tally.step / self._per_epoch,
            "loss": tally.loss_since_point / ((tally.step - tally.last_point) * self._batch_size),
            **tally.latest,
        }
        point["images_per_second"] = self._speed(now) or point["images_per_second"]
        if tally.step % self._per_epoch == 0:
            images = self._per_epoch * self._batch_size
            point["train_loss"] = tally.epoch_loss / images
            point["train_accuracy"] = tally.epoch_correct / images
            tally.epoch_loss = tally.epoch_correct = 0.0
        if held_out:
            names = "loss", "top1", "top5", "top1_before_reestimation"
            scores = {name: getattr(held_out, name) for name in names}
            point |= {f"{held_out.split}_{k}": v for k, v in scores.items() if v is not None}

        self._file.write(json.dumps(point).encode() + b"\n")
        self._file.flush()
        self._curves.add(tally.step, {k: v for k, v in point.items() if k not in ("step", "epoch")})
        tally.last_point, tally.loss_since_point, tally.lines = tally.step, 0.0, tally.lines + 1
        self._timed_from, self.last = (now, tally.step), point
        return point
