"""The entry point, which turns errors into messages and exit codes."""

import io
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from rootleaf import console
from rootleaf.cli.arguments import parse
from rootleaf.cli.commands import COMMANDS
from rootleaf.errors import Interrupted, UserError


def _run(arguments: Namespace) -> int:
    try:
        COMMANDS[arguments.command](arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # such as `rootleaf predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        console.error(f"error: {error}")
        return 2
    except Interrupted as stop:
        console.say(f"Interrupted. {stop}")
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 128 + signal.SIGINT
    return 0


def _run_among_hosts(arguments: Namespace) -> int:
    """A host that fails leaves at once. At an ordinary exit it would wait for the others."""
    try:
        status = _run(arguments)
    except Exception:
        traceback.print_exc()
        status = 1
    if 0 < status < 128:
        os._exit(status)
    return status


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal cannot spell
    try:
        arguments = parse(sys.argv[1:] if words is None else words)
    except UserError as error:
        console.error(f"error: {error}")
        return 2
    return (_run_among_hosts if getattr(arguments, "coordinator", None) else _run)(arguments)
