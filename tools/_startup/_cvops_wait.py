"""Runs a command, passes signals on to it, and ends as it did, so that Python reports at exit."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
from contextlib import suppress


def _came_from_the_terminal(number: int) -> bool:
    """Then the command has got it too, and a second Ctrl-C would cut its cleaning up short."""
    with suppress(OSError), open("/dev/tty") as terminal:
        is_in_front = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        return is_in_front and number in (signal.SIGINT, signal.SIGQUIT)
    return False


def main(command: list[str]) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        print(f"cvops: run: {error}", file=sys.stderr)
        return 126

    def pass_on(number: int, _: object) -> None:
        if not _came_from_the_terminal(number):
            child.send_signal(number)

    for name in "HUP", "INT", "QUIT", "TERM", "USR1", "USR2":
        signal.signal(getattr(signal, f"SIG{name}"), pass_on)
    status = child.wait()
    if status < 0:
        atexit._run_exitfuncs()
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
