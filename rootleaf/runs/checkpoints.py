"""Orbax checkpoints of host arrays, so that any machine can open them.

A checkpoint has four items: `model` is all that inference needs, `training` is the loop's state,
`progress` is its counters, and `checksums` covers the other three, which Orbax does not.
"""

import functools
import itertools
import json
import logging
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.files import flush
from rootleaf.nets.classifier import Variables
from rootleaf.training.step import State

_KEPT = 2
_TREES = ("model", "training")


def _as_saved(tree: Any) -> Any:
    """Nested dicts under plain names, whatever containers Optax uses."""
    return jax.device_get(serialization.to_state_dict(tree))


def _checksum(item: str, content: Any) -> int:
    if item not in _TREES:
        return zlib.crc32(json.dumps(content, sort_keys=True).encode())
    total = 0
    for value in jax.tree.leaves(content):
        total = zlib.crc32(np.ascontiguousarray(value).data, total)
    return total


def _alone() -> ocp.options.MultiprocessingOptions:
    """Orbax would otherwise wait for every host to save or restore with this one."""
    me = jax.process_index()
    return ocp.options.MultiprocessingOptions(me, {me} if jax.process_count() > 1 else None)


def _handler(item: str) -> Any:
    kind = ocp.PyTreeCheckpointHandler if item in _TREES else ocp.JsonCheckpointHandler
    return kind(multiprocessing_options=_alone())


def _read(path: Path) -> Any:
    with ocp.Checkpointer(_handler(path.name), multiprocessing_options=_alone()) as reader:
        return reader.restore(path)


@functools.cache
def _quieten_orbax() -> None:
    """We report what it raises. It would also log that, and once for each array in flight."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    hook = sys.unraisablehook

    def filtered(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            hook(event)

    sys.unraisablehook = filtered


class Damaged(UserError):
    pass


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verified = False
        _quieten_orbax()

    def _steps(self) -> list[int]:
        # A checkpoint has its bare number only while it is whole.
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def latest_step(self) -> int | None:
        return max(self._steps(), default=None)

    def _discard(self, path: Path) -> None:
        discarded = path.with_name(".discarded")
        shutil.rmtree(discarded, ignore_errors=True)
        shutil.rmtree(path.rename(discarded))  # renamed, so no part passes for the whole

    def clear(self) -> None:
        self._discard(self.folder)

    def save(self, state: State, model: Variables, progress: dict[str, Any]) -> None:
        step = int(state.step)
        items = {"model": _as_saved(model), "training": _as_saved(state), "progress": progress}
        if not all(np.isfinite(value).all() for value in jax.tree.leaves(items["training"])):
            raise UserError(
                f"The weights are not finite at step {step:,}, so they were not saved. "
                "Start a new run with a lower optimizer.learning_rate."
            )
        items["checksums"] = {item: _checksum(item, content) for item, content in items.items()}
        unfinished = self.folder / ".unfinished"
        try:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            for item, content in items.items():
                with ocp.Checkpointer(_handler(item), multiprocessing_options=_alone()) as writer:
                    writer.save(unfinished / item, content)
            for path in filter(Path.is_file, unfinished.rglob("*")):
                flush(path)  # Orbax does not
            unfinished.rename(self.folder / str(step))
        except (OSError, ValueError) as error:  # TensorStore reports I/O failures as ValueError
            shutil.rmtree(unfinished, ignore_errors=True)
            cause = "the disk is full" if "No space" in str(error) else f"{error!s:.300}"
            raise UserError(
                f"Could not save step {step:,} in {self.folder}: {cause}\n"
                "Earlier checkpoints are intact. Repeat the command once that is mended."
            ) from error
        for old in self._steps()[:-_KEPT]:
            self._discard(self.folder / str(old))

    def _restore(self, item: str, step: int | None = None) -> Any:
        step = step or self.latest_step()
        if step is None:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train it first.")
        path = self.folder / str(step)
        try:
            content = _read(path / item)
            sums = _read(path / "checksums") if (path / "checksums").exists() else {}  # format 1
            if item in sums and sums[item] != _checksum(item, content):
                raise ValueError(f"its {item} is not what was saved")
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
        return content

    def set_aside_damaged(self) -> None:
        """If the newest checkpoint is damaged and the one before is not, go back to that."""
        steps = [] if self._verified else self._steps()

        def check(step: int) -> None:
            for item in (*_TREES, "progress"):
                self._restore(item, step)

        try:
            if steps:
                check(steps[-1])
        except Damaged as damage:
            if len(steps) == 1:
                raise
            check(steps[-2])
            names = (self.folder / f"damaged-{steps[-1]}-{n}" for n in itertools.count(1))
            kept = (self.folder / str(steps[-1])).rename(next(n for n in names if not n.exists()))
            cause = str(damage).rpartition("\n")[0]
            console.warn(
                f"{cause}\nIt is now {kept}, and training goes on from step {steps[-2]:,}."
            )
        self._verified = bool(steps) or self._verified

    def restore_model(self) -> Variables:
        return self._restore("model")

    def restore_training(self, like: State) -> State:
        return serialization.from_state_dict(like, self._restore("training"))

    def restore_progress(self) -> dict[str, Any]:
        return self._restore("progress")
