"""Where one network keeps its checkpoints and logs."""

import contextlib
import ctypes
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import PathLike
from rootleaf.runs.checkpoints import Checkpoints

ELSEWHERE = "Nothing was changed. To start a new run, give another --workdir."

_WINDOWS_PATH_LIMIT = 260
_DEEPEST_FILE = 150  # characters below the folder, while a leaf's checkpoint is being written


class ModelFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = Checkpoints(self.path / "state")
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "tensorboard"
        self._lock = filelock.FileLock(self.path / ".lock")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the log's points. A last line that is still being written is left out."""
        lines = self.metrics.read_bytes().split(b"\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise UserError(f"{self.metrics} is damaged: {error}") from error

    def read_progress(self) -> dict[str, Any]:
        return self.checkpoints.restore("progress") if self.checkpoints.latest_step() else {}

    def _check_path_length(self) -> None:
        """Orbax's files lie deep, and Windows refuses long paths unless they are enabled."""
        if sys.platform != "win32" or len(str(self.path)) + _DEEPEST_FILE < _WINDOWS_PATH_LIMIT:
            return
        if not ctypes.windll.ntdll.RtlAreLongPathsEnabled() & 1:
            raise UserError(
                f"The checkpoints in {self.path} would pass Windows' limit of "
                f"{_WINDOWS_PATH_LIMIT} characters in a path. Give a short --workdir, such as "
                "C:\\runs\\a, or set LongPathsEnabled in the registry."
            )

    def _acquire(self, wait: bool) -> None:
        self._check_path_length()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout as error:
            if not wait:
                raise UserError(
                    f"Another process is training in {self.path}. {ELSEWHERE}"
                ) from error
            console.say(f"Waiting for the process that is working in {self.path}")
            self._lock.acquire()

    @contextlib.contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Hold the folder for one training process. This also shows that it can be written."""
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            self._acquire(wait)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Give another --workdir."
            ) from error
        try:
            yield
        finally:
            self._lock.release()
            if made and not wait and {path.name for path in self.path.glob("*")} <= {".lock"}:
                with contextlib.suppress(OSError):  # another run may use a parent by now
                    (self.path / ".lock").unlink(missing_ok=True)  # this run never began
                    for path in made:
                        path.rmdir()
