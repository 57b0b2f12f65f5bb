"""Messages and progress, on standard error."""

import contextlib
import datetime
import logging
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10

_muted = False


class Advance(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


def printable(text: str) -> str:
    """Spell out control characters, so that a file's name cannot steer the terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def mute() -> None:
    """Say nothing from now on but errors: another process speaks for this one."""
    global _muted
    _muted = True


def error(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def say(message: str) -> None:
    if not _muted:
        error(message)


def warn(message: str, details: Sequence[str] = (), limit: int = 20) -> None:
    lines = [f"warning: {message}", *(f"  {line}" for line in details[:limit])]
    if len(details) > limit:
        lines.append(f"  and {len(details) - limit:,} more")
    say("\n".join(lines))


@contextlib.contextmanager
def quiet_absl() -> Iterator[None]:
    """Silence the logger of Orbax and tfds for a while, and leave logging as it was."""
    from absl.logging import get_absl_logger

    logger, stand_in = get_absl_logger(), logging.NullHandler()
    was_disabled, logger.disabled = logger.disabled, True
    logging.root.addHandler(stand_in)  # with no handler there, absl would install one for good
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)
        logger.disabled = was_disabled


@contextlib.contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """Show a bar on a terminal, and an occasional plain line elsewhere."""
    on_terminal = sys.stderr.isatty() and not _muted
    first, started = done, time.monotonic()
    shown = started

    with contextlib.ExitStack() as stack:
        if on_terminal:
            from rich import console, progress

            bar = progress.Progress(
                progress.TextColumn(title, markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True, soft_wrap=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            task = stack.enter_context(bar).add_task("", total=total, completed=done)

        def advance(amount: int, note: str = "") -> None:
            nonlocal done, shown
            done += amount
            now = time.monotonic()
            if done == first or now - shown < (0.2 if on_terminal else _PLAIN_LINE_SECONDS):
                return
            shown = now
            rate = (done - first) / (now - started)
            left = datetime.timedelta(seconds=round(max(total - done, 0) / rate))
            note = note or f"{rate:,.0f} {unit}/s"
            status = f"{done:,}/{total:,} {unit}, {note}, {left} left"
            if on_terminal:
                bar.update(task, completed=done, description=status)
            else:
                say(f"{title}: {status}")

        yield advance
