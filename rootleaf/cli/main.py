"""The entry point, which turns errors into messages and exit codes."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from rootleaf import console
from rootleaf.cli.arguments import parse
from rootleaf.cli.commands import COMMANDS
from rootleaf.errors import Interrupted, UserError


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the terminal cannot spell
    try:
        arguments = parse(sys.argv[1:] if words is None else words)
        COMMANDS[arguments.command](arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # such as `rootleaf predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UserError, OSError) as error:
        console.say(f"error: {error}")
        return 2
    except Interrupted as stop:
        console.say(f"Interrupted. {stop}")
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        console.say("Interrupted.")
        return 128 + signal.SIGINT
    return 0
