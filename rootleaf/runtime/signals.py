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
        self.abandoning = False

    def unless_caught(self, work: Callable[[], Result]) -> Result:
        """Do `work`, but raise `Abandoned` as soon as there is a signal."""
        try:
            self.abandoning = True
            if self.caught:
                raise Abandoned
            return work()
        finally:
            self.abandoning = False


@contextlib.contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Collect the first Ctrl-C or SIGTERM, so the loop can save. A second one acts at once."""
    signals = Signals()
    if threading.current_thread() is not threading.main_thread():
        yield signals  # Python gives signals only to the main thread
        return
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def collect(number: int, _: object) -> None:
        restore()
        signals.caught = number
        if signals.abandoning:
            raise Abandoned

    for number in usual:
        signal.signal(number, collect)
    try:
        yield signals
    finally:
        restore()
