"""The training loop: dispatch steps, log, evaluate and save."""

import collections
import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from rootleaf import console
from rootleaf.errors import Interrupted
from rootleaf.input_pipeline.batching import Block, Feed
from rootleaf.runs.metrics_log import MetricsLog, Tally
from rootleaf.runtime import hosts, memory
from rootleaf.runtime.signals import Abandoned, Signals, deferred_signals
from rootleaf.training.dispatching import Dispatch, Training
from rootleaf.training.evaluation import Evaluation
from rootleaf.training.step import History, Learner, Orders, State

_DISPATCH_SECONDS = 1.0  # long enough to hide a dispatch, short enough to answer Ctrl-C


@dataclasses.dataclass
class Loop:
    learner: Learner
    feed: Feed
    orders: Orders
    log: MetricsLog
    evaluate: Callable[[State], Evaluation | None]
    save: Callable[[State, Tally], None]

    def __post_init__(self) -> None:
        self._pending: collections.deque[tuple[int, History]] = collections.deque()
        self._dispatch_steps = 1
        self._settled_at = time.perf_counter()

    def _settle(self, leave: int, advance: console.Advance) -> None:
        """Read finished dispatches. With `leave` queued behind them, the device is never idle."""
        log, layout = self.log, self.learner.layout
        while len(self._pending) > leave:
            steps, history = self._pending.popleft()
            point = log.next_point(log.tally.step)
            log.add(jax.device_get(history), steps)
            memory.tend()
            now = time.perf_counter()
            paced = int(steps * _DISPATCH_SECONDS / (now - self._settled_at))
            self._dispatch_steps = min(max(paced, 1), 4 * self._dispatch_steps, layout.block_steps)
            self._settled_at = now
            if log.tally.step == point and point % self.feed.steps_per_epoch:
                log.write_point()
            note = "{images_per_second:,.0f} images/s, loss {loss:.3f}"
            advance(steps, note.format_map(log.last) if log.last else "")

    def _dispatches(self, step: int, stop: int) -> Iterator[tuple[Block, int]]:
        """Yield blocks and step counts from `step` to `stop`, never crossing a log point."""
        for block, end in self.feed.spans(step, stop):
            while step < end:
                (paced,) = hosts.largest(self._dispatch_steps)
                count = min(min(end, self.log.next_point(step)) - step, paced)
                yield block, count
                step += count

    def _end_epoch(self, state: State, signals: Signals) -> None:
        """Score and log the epoch. A signal puts that off until the run is continued."""
        with contextlib.suppress(Abandoned):
            if hosts.count() > 1:  # they score together, so none may leave
                held_out = self.evaluate(state)
            else:
                held_out = signals.unless_caught(lambda: self.evaluate(state))
            point = self.log.write_point(held_out)
            line = "Epoch {epoch:.0f}: loss {train_loss:.4f}, accuracy {train_accuracy:.2%}"
            if held_out:
                line += f"; {held_out.split} loss {held_out.loss:.4f}, top-1 {held_out.top1:.2%}"
            console.say(line.format_map(point))

    def _checkpoint(self, state: State, stop: int) -> None:
        tally = copy.copy(self.log.tally)
        if tally.last_point < tally.step == stop and stop % self.feed.steps_per_epoch:
            self.log.write_point()  # the tally leaves it out, so a continued run drops it
        self.log.sync()
        self.save(state, tally)

    def run(self, state: State, stop: int) -> Training[State]:
        """Train until step `stop`, and save there."""
        step, saved_at = self.log.tally.step, time.monotonic()
        per_epoch = self.feed.steps_per_epoch
        with (
            deferred_signals() as signals,
            console.progress("Training", stop, "steps", done=step) as advance,
        ):
            if self.log.tally.last_point < step and step % per_epoch == 0:
                self._end_epoch(state, signals)
                if self.log.tally.last_point < step:
                    raise Interrupted(step, signals.caught)
            for block, count in self._dispatches(step, stop):
                orders = self.orders._replace(steps=np.int32(count))
                state, history = yield Dispatch(self.learner, state, orders, block)
                self._pending.append((count, history))
                step += count
                # The first steps are read at once, so their times are not blurred by compilation.
                self._settle(0 if step % per_epoch == 0 or not self.log.last else 1, advance)
                if step % per_epoch == 0:
                    self._end_epoch(state, signals)
                since_saved = time.monotonic() - saved_at
                overdue = since_saved >= self.learner.config.checkpoint_every_seconds
                saving, caught = hosts.largest(overdue or step == stop, signals.caught)
                if saving or caught:
                    self._settle(0, advance)
                    self._checkpoint(state, stop)
                    saved_at = time.monotonic()
                    (caught,) = hosts.largest(signals.caught)
                    if caught:
                        raise Interrupted(step, caught)
        return state
