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


_holders: list[tuple[Signals, Callable[[], None]]] = []  # the main thread's open deferrals


def _defer() -> tuple[Signals, Callable[[], None]]:
    signals = Signals()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def note(number: int, _: object) -> None:
        restore()
        signals.note(number)

    for number in usual:
        signal.signal(number, note)
    return signals, restore


@contextlib.contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Collect the first Ctrl-C or SIGTERM, so the loop can save. A second one acts at once.

    Loops that take turns share it, and may end in any order.
    """
    if threading.current_thread() is not threading.main_thread():
        yield Signals()
        return
    _holders.append(_holders[0] if _holders else _defer())
    try:
        yield _holders[0][0]
    finally:
        _, restore = _holders.pop()
        if not _holders:
            restore()
