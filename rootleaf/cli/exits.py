"""Turning errors into messages and exit codes."""

import os
import signal
import sys
import traceback
from collections.abc import Callable

from rootleaf import console
from rootleaf.errors import Interrupted, UserError


def exit_status(command: Callable[[], None]) -> int:
    try:
        command()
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


def exit_status_among_hosts(command: Callable[[], None]) -> int:
    """A host that fails leaves at once. At an ordinary exit it would wait for the others."""
    try:
        status = exit_status(command)
    except Exception:
        traceback.print_exc()
        status = 1
    if 0 < status < 128:
        os._exit(status)
    return status
