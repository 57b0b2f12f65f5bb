"""Orbax checkpoints of host arrays, so that any machine can open them.

A checkpoint has three items: `model` is all that inference needs, `training` is the loop's state,
and `progress` is its counters.
"""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

from rootleaf.errors import UserError
from rootleaf.nets.classifier import Variables
from rootleaf.training.step import State

_KEPT = 2


def _as_saved(tree: Any) -> Any:
    """Nested dicts under plain names, whatever containers Optax uses."""
    return jax.device_get(serialization.to_state_dict(tree))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of routine things

    def latest_step(self) -> int | None:
        # Orbax gives a checkpoint its bare number only when it is whole.
        steps = [int(path.name) for path in self.folder.glob("*") if path.name.isdecimal()]
        return max(steps, default=None)

    def clear(self) -> None:
        discarded = self.folder.with_name(".discarded")
        shutil.rmtree(discarded, ignore_errors=True)
        shutil.rmtree(self.folder.rename(discarded))  # renamed, so no part passes for the whole

    def save(self, state: State, model: Variables, progress: dict[str, Any]) -> None:
        step, training = int(state.step), _as_saved(state)
        if not all(np.isfinite(value).all() for value in jax.tree.leaves(training)):
            raise UserError(
                f"The weights are not finite at step {step:,}, so they were not saved. "
                "Start a new run with a lower optimizer.learning_rate."
            )
        options = ocp.CheckpointManagerOptions(
            max_to_keep=_KEPT, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        items = ocp.args.Composite(
            model=ocp.args.PyTreeSave(_as_saved(model)),
            training=ocp.args.PyTreeSave(training),
            progress=ocp.args.JsonSave(progress),
        )
        try:
            with ocp.CheckpointManager(self.folder, options=options) as manager:
                manager.save(step, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports I/O failures as ValueError
            raise UserError(
                f"Could not save step {step:,} in {self.folder}: {error}\n"
                "Earlier checkpoints are intact. Repeat the command once that is mended."
            ) from error

    @contextlib.contextmanager
    def _latest(self) -> Iterator[Path]:
        step = self.latest_step()
        if step is None:
            raise UserError(f"{self.folder.parent} has no checkpoint yet. Train it first.")
        path = self.folder / str(step)
        try:
            yield path
        except Exception as error:  # Orbax raises plain Exception, among others
            raise UserError(
                f"The checkpoint {path} cannot be read: {error!s:.300}\n"
                "Restore it from a copy, or move it away to use the one before it."
            ) from error

    def restore_model(self) -> Variables:
        with self._latest() as path, ocp.PyTreeCheckpointer() as reader:
            return reader.restore(path / "model")

    def restore_training(self, like: State) -> State:
        with self._latest() as path, ocp.PyTreeCheckpointer() as reader:
            return serialization.from_state_dict(like, reader.restore(path / "training"))

    def restore_progress(self) -> dict[str, Any]:
        with self._latest() as path, ocp.Checkpointer(ocp.JsonCheckpointHandler()) as reader:
            return reader.restore(path / "progress")
