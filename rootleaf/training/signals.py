"""Putting off Ctrl-C and SIGTERM until a checkpoint is saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

Result = TypeVar("Result")


class Abandoned(BaseException):
    """A signal came during work that can be done again."""


class Signals:
    def __init__(self) -> None:
        self.caught = 0  # the signal's number
        self._abandoning = False

    def note(self, number: int) -> None:
        self.caught = number
        if self._abandoning:
            raise Abandoned

    def unless_caught(self, work: Callable[[], Result]) -> Result:
        """Do `work`, but raise `Abandoned` as soon as there is a signal."""
        try:
            self._abandoning = True
            if self.caught:
                raise Abandoned
            return work()
        finally:
            self._abandoning = False


@contextlib.contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Collect the first Ctrl-C or SIGTERM, so the loop can save. A second one acts at once."""
    signals = Signals()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, _: object) -> None:
        restore()
        signals.note(number)

    for number in usual:
        signal.signal(number, note)
    try:
        yield signals
    finally:
        restore()
