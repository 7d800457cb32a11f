"""Starts the program on Linux and macOS, where it takes this process's place.

So its signals, terminal, streams and exit status are its own, with nothing to pass on. A Python
prints the closing report as it exits. For a program that is killed, or that is no Python, a
watcher outside its process group does so just after it has ended.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from cvops.tools.wrapper import report, settings

assert sys.platform != "win32"


def launch(program: list[str], environment: dict[str, str], log: str | None) -> NoReturn:
    if log:
        environment |= {settings.PROGRAM: str(os.getpid()), settings.OUTERMOST_PYTHON: ""}
        _start_watcher(os.getpid(), log)
    # Python ignores these two, and an ignored signal would stay so in the program.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(program[0], program, environment)


def _start_watcher(pid: int, log: str) -> None:
    """Forks twice, so that the program has no child that it did not start."""
    if child := os.fork():
        with suppress(ChildProcessError):  # The caller has set SIGCHLD to be ignored.
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        # A scheduler signals every process of a job, whatever its group.
        for name in "SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2":
            signal.signal(getattr(signal, name), signal.SIG_IGN)
        # Only standard error is kept, so that any other pipe closes when the program closes it.
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor != 2:
                with suppress(OSError):
                    os.close(descriptor)
        if not os.fork():
            _wait_for_exit(pid)
            report.close(log)
    finally:
        os._exit(0)


def _wait_for_exit(pid: int) -> None:
    """A zombie has exited too: its parent may be reading our standard error before it reaps it."""
    with suppress(ProcessLookupError, FileNotFoundError):
        if sys.platform == "linux":
            status = Path(f"/proc/{pid}/stat")
            while status.read_bytes().rpartition(b")")[2].split()[0] != b"Z":
                time.sleep(0.05)
        else:
            ending = select.kevent(pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)
            select.kqueue().control([ending], 1)
