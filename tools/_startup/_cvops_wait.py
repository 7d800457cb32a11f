"""Runs a command as a child process, so that this Python can print the report when it exits.

It passes signals on to the command, and ends with the command's exit status or signal.
"""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
from contextlib import suppress


def _came_from_the_terminal(number: int) -> bool:
    """The terminal signals the command too, and a second Ctrl-C would interrupt its cleanup."""
    with suppress(OSError), open("/dev/tty") as terminal:
        is_in_foreground = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
        return is_in_foreground and number in (signal.SIGINT, signal.SIGQUIT)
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
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
