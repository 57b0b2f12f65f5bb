"""Orbax checkpoints of host arrays, so that any machine can open them.

A checkpoint has four items: `model` is all that inference needs, `training` is the loop's state,
`progress` is its counters, and `checksums` covers the other three, which Orbax does not.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import flush
from rootleaf.runs.formats import FORMAT_VERSION, upgraded_item

with console.quiet_absl():  # it logs as it is imported
    import orbax.checkpoint as ocp

_KEPT = 2
_WRITER_SECONDS = 60
_TREES = ("model", "training")
_ITEMS = (*_TREES, "progress")
_DISCARDED = ".discarded"


def _checksum(item: str, content: Any) -> int:
    if item not in _TREES:
        return zlib.crc32(json.dumps(content, sort_keys=True).encode())
    total = 0
    for value in jax.tree.leaves(content):
        total = zlib.crc32(np.ascontiguousarray(value).data, total)
    return total


def _this_host_only() -> ocp.options.MultiprocessingOptions:
    """Orbax would otherwise wait for every host to save or restore with this one."""
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(me, {me} if jax.process_count() > 1 else None)


def _handler(item: str) -> Any:
    kind = ocp.PyTreeCheckpointHandler if item in _TREES else ocp.JsonCheckpointHandler
    with console.quiet_absl():
        return kind(multiprocessing_options=_this_host_only())


def _unless_loop_closed(hook: Callable[[Any], Any], event: Any) -> None:
    if str(event.exc_value) != "Event loop is closed":
        hook(event)


@contextlib.contextmanager
def _quiet_orbax() -> Iterator[None]:
    """We report what it raises. It would also log that, and once for each array in flight.

    After a fault the hook stays, since the abandoned arrays complain later, from other threads.
    """
    usual = sys.unraisablehook
    if getattr(usual, "func", None) is not _unless_loop_closed:
        sys.unraisablehook = functools.partial(_unless_loop_closed, usual)
    earlier_threads = set(threading.enumerate())
    with console.quiet_absl():
        try:
            yield
        except Exception:  # it raises for one item while it is still writing the others
            for thread in set(threading.enumerate()) - earlier_threads:
                if type(thread).__module__.startswith("orbax"):
                    threading.Thread.join(thread, _WRITER_SECONDS)  # its own would raise again
            raise
    sys.unraisablehook = usual


def _read(path: Path) -> Any:
    with (
        _quiet_orbax(),
        ocp.Checkpointer(_handler(path.name), multiprocessing_options=_this_host_only()) as reader,
    ):
        return reader.restore(path)


def _delete(folder: Path) -> None:
    """Empty each file first: Google Drive keeps a deleted one in its bin, against the quota."""
    if folder.is_symlink():
        folder.unlink()
        return
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink() and path.stat().st_nlink == 1:  # a backup may share it
                    os.truncate(path, 0)
    shutil.rmtree(folder, ignore_errors=True)


class Damaged(UserError):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verified = False

    def _steps(self) -> list[int]:
        # A checkpoint has its bare number only while it is whole.
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def latest_step(self) -> int | None:
        return max(self._steps(), default=None)

    def latest_stamp(self) -> tuple[int, int] | None:
        """Return the newest checkpoint's step, and its time: a step can be trained again."""
        step = self.latest_step()
        return None if step is None else (step, (self.folder / str(step)).stat().st_mtime_ns)

    def clear(self) -> None:
        discarded = self.folder.with_name(_DISCARDED)
        _delete(discarded)
        _delete(self.folder.rename(discarded))  # renamed, so no part passes for the whole

    def _delete_leftovers(self) -> None:
        """Delete what has been rotated out, and any save that was cut off."""
        for path in (*self.folder.glob(".*/"), *self.folder.glob("*.orbax-checkpoint-tmp*")):
            if path.is_dir():
                _delete(path)

    def save(self, step: int, model: Any, training: Any, progress: dict[str, Any]) -> None:
        """`model` and `training` are nested dicts of NumPy arrays."""
        items = {"model": model, "training": training, "progress": progress}
        sums = {item: _checksum(item, content) for item, content in items.items()}
        contents = ocp.args.Composite(
            model=ocp.args.PyTreeSave(model),
            training=ocp.args.PyTreeSave(training),
            progress=ocp.args.JsonSave(progress),
            checksums=ocp.args.JsonSave(sums | {"format_version": FORMAT_VERSION}),
        )
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT,
            create=False,
            todelete_subdir=_DISCARDED,
            enable_async_checkpointing=False,
            multiprocessing_options=_this_host_only(),
        )
        handlers = {item: _handler(item) for item in (*_ITEMS, "checksums")}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._delete_leftovers()
            with (
                _quiet_orbax(),
                ocp.CheckpointManager(
                    self.folder, item_handlers=handlers, options=options
                ) as saver,
            ):
                saver.save(step, args=contents, force=True)
            for path in filter(Path.is_file, (self.folder / str(step)).rglob("*")):
                flush(path)  # Orbax does not
        except (OSError, ValueError) as error:  # TensorStore reports I/O failures as ValueError
            cause = "the disk is full" if "No space" in str(error) else f"{error!s:.300}"
            raise UserError(
                f"Could not save step {step:,} in {self.folder}: {cause}\n"
                "Earlier checkpoints are intact. Repeat the command once that is mended."
            ) from error
        finally:
            self._delete_leftovers()

    def restore(self, item: str, step: int | None = None) -> dict[str, Any]:
        step = step or self.latest_step()
        if step is None:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train it first.")
        path = self.folder / str(step)
        try:
            content = _read(path / item)
            sums = _read(path / "checksums") if (path / "checksums").exists() else {}
            if item in sums and sums[item] != _checksum(item, content):
                raise ValueError(f"its {item} is not what was saved")
            return upgraded_item(item, content, sums.get("format_version", 0), step)
        except MemoryError:
            raise
        except Exception as error:  # Orbax raises plain Exception, among others
            remedy = "move it away to start this network again"
            if len(self._steps()) > 1:
                remedy = "repeat the train command, which goes on from the one before it"
            raise Damaged(
                f"The checkpoint {path} cannot be read: {error!s:.300}\n"
                f"Restore it from a copy, or {remedy}."
            ) from error

    def restore_model(self, step: int | None = None) -> dict[str, Any]:
        return self.restore("model", step)

    def set_aside_damaged(self) -> None:
        """If the newest checkpoint is damaged and the one before is not, go back to that."""
        steps = self._steps()
        if self._verified or not steps:
            return
        try:
            for item in _ITEMS:
                self.restore(item, steps[-1])
        except Damaged as damage:
            if len(steps) == 1:
                raise
            for item in _ITEMS:
                self.restore(item, steps[-2])
            names = (self.folder / f"damaged-{steps[-1]}-{n}" for n in itertools.count(1))
            kept = (self.folder / str(steps[-1])).rename(next(n for n in names if not n.exists()))
            cause = str(damage).rpartition("\n")[0]
            console.warn(
                f"{cause}\nIt is now {kept}, and training goes on from step {steps[-2]:,}."
            )
        self._verified = True
