"""The error for what a user can put right, and help with wording it."""

import contextlib
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """A mistake in a command, a config or the data. The message names the cause and the fix."""


class Interrupted(KeyboardInterrupt):
    """Training was stopped by a signal, after it had saved a checkpoint."""

    def __init__(self, step: int, signal_number: int) -> None:
        super().__init__(f"Saved at step {step:,}. Repeat the command to continue.")
        self.signal_number = signal_number


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" if one of `known` is close to `word`, and "" otherwise."""
    import difflib  # late, so that `python -m rootleaf` has first taken a run folder off the path

    if not any(map(str.isalpha, word)):
        return ""  # -1 is no slip for 1, nor 11 for 12
    # A section that two fields share makes them look alike, so only what follows is compared.
    section = word.casefold().rpartition(".")[0] + "."
    by_folded = {name.casefold().removeprefix(section): name for name in known}
    close = difflib.get_close_matches(word.casefold().removeprefix(section), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first few of `names`, and count the rest."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


@contextlib.contextmanager
def naming_part(part: str, form: str) -> Iterator[None]:
    """The cause stays attached, so Python shows where in the user's code it lies."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error!s:.500}"
        raise UserError(f"{part} failed, with {problem}\nIt must be {form}.") from error
