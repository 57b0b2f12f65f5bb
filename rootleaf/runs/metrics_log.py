"""metrics.jsonl and the TensorBoard curves."""

import dataclasses
import json
import math
import os
import time
from pathlib import Path
from typing import BinaryIO

from rootleaf.errors import UserError

LOWER_RATE = "Start a new run with a lower optimizer.learning_rate (for a CRBM, pretrain's)."

_EARLY_POINTS = (1, 2, 3, 5, 10, 20, 50)

Numbers = dict[str, float]


@dataclasses.dataclass
class Progress:
    """Saved with each checkpoint, so a resumed run logs and keeps what an unbroken one does."""

    step: int = 0
    total_steps: int = 0
    last_point: int = 0  # the step of the log's last line
    since_point: Numbers = dataclasses.field(default_factory=dict)  # sums over images
    since_epoch: Numbers = dataclasses.field(default_factory=dict)
    latest: Numbers = dataclasses.field(default_factory=dict)  # the last step's other values
    best: Numbers = dataclasses.field(default_factory=dict)  # the kept epoch, its top1 and its loss
    micro_batches: int = 1  # with BatchNorm, this is part of the run
    # If it began from unfinished networks, their steps then, such as " 40 12". Should they train
    # on, it starts again.
    early_start: str = ""
    fingerprint: str = ""  # of its data, if run.json does not describe that


def _open_at(path: Path, step: int) -> BinaryIO:
    """Open a log to append, dropping what follows `step`: those steps are taken again."""
    file, kept_bytes = path.open("a+b"), 0
    file.seek(0)
    for line in file:
        try:
            if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                break
        except ValueError:  # a line that a power cut left unwritten
            break
        kept_bytes += len(line)
    file.truncate(kept_bytes)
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

    def add(self, step: int, values: Numbers) -> None:
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary={"value": scalars})

    def close(self) -> None:
        self._writer.close()


class MetricsLog:
    def __init__(
        self,
        path: Path,
        curves: Path,
        progress: Progress,
        *,
        batch_size: int,
        steps_per_epoch: int,
        every_steps: int,
    ) -> None:
        self._progress, self._every = progress, every_steps
        self._batch_size, self._per_epoch = batch_size, steps_per_epoch
        self._file = _open_at(path, progress.last_point)
        self._curves = Curves(curves, progress.last_point + 1)
        self._timed_steps, self._timed_seconds = 0, 0.0  # since the last point
        self.last: Numbers = {}

    def close(self) -> None:
        self._file.close()
        self._curves.close()

    def sync(self) -> None:
        """A checkpoint counts on the lines before it, so they must reach the disk first."""
        os.fsync(self._file.fileno())

    def add_step(self, sums: Numbers, values: Numbers, seconds: float) -> None:
        """Count one step, and log it if it is due. An epoch's end waits for its score."""
        progress = self._progress
        progress.step += 1
        for name, value in sums.items():
            if not math.isfinite(value):
                raise UserError(
                    f"The {name} is {value} at step {progress.step:,}; any earlier checkpoint is "
                    f"intact. {LOWER_RATE}"
                )
            progress.since_epoch[name] = progress.since_epoch.get(name, 0.0) + value
            if name != "accuracy":  # which says little over a few steps
                progress.since_point[name] = progress.since_point.get(name, 0.0) + value
        self._timed_steps += 1
        self._timed_seconds += seconds
        speed = self._timed_steps * self._batch_size / self._timed_seconds
        progress.latest = values | {"images_per_second": speed}
        due = progress.step % self._every == 0 or progress.step in _EARLY_POINTS
        if due and progress.step % self._per_epoch:
            self.write_point()

    def write_point(self, scores: Numbers | None = None) -> Numbers:
        progress = self._progress
        point = {"step": progress.step, "epoch": progress.step / self._per_epoch}
        images = (progress.step - progress.last_point) * self._batch_size
        point |= {name: total / images for name, total in progress.since_point.items()}
        point |= progress.latest
        if progress.step % self._per_epoch == 0:
            images = self._per_epoch * self._batch_size
            point |= {
                f"train_{name}": total / images for name, total in progress.since_epoch.items()
            }
            progress.since_epoch = {}
        point |= scores or {}

        self._file.write(json.dumps(point).encode() + b"\n")
        self._file.flush()
        curves = {name: value for name, value in point.items() if name not in ("step", "epoch")}
        self._curves.add(progress.step, curves)
        progress.last_point, progress.since_point = progress.step, {}
        self._timed_steps, self._timed_seconds, self.last = 0, 0.0, point
        return point
