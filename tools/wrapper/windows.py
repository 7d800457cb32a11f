"""Starts the program on Windows, which has no exec, as a child that cannot outlive this process."""

from __future__ import annotations

import ctypes
import shutil
import signal
import subprocess
import sys

from cvops.tools.wrapper import report

assert sys.platform == "win32"

_EXTENDED_LIMIT_INFORMATION = 9
_BREAKAWAY_OK, _KILL_ON_JOB_CLOSE = 0x800, 0x2000
_CREATE_SUSPENDED = 0x4
_PROCESS_ALL_ACCESS = 0x1FFFFF
_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = ctypes.c_void_p


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION of 64-bit Windows."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("other_limits", ctypes.c_uint64 * 15),
    )


def launch(program: list[str], environment: dict[str, str], log: str | None) -> int:
    # Windows closes the job, and so ends its processes, if this process is killed.
    job = ctypes.c_void_p(_check(_kernel32.CreateJobObjectW(None, None)))
    _set_limits(job, _BREAKAWAY_OK | _KILL_ON_JOB_CLOSE)
    # The console gives Ctrl-C and Ctrl-Break to the program too, which decides whether to end.
    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, lambda *_: None)
    # CreateProcess would look beside this Python before it looks on PATH, and only for an .exe.
    command = [shutil.which(program[0]) or program[0], *program[1:]]
    status = _start_in(job, command, environment).wait()
    _set_limits(job, _BREAKAWAY_OK)  # What the program has left in the background lives on.
    if log:
        report.close(log)
    # sys.exit takes a signed number, and a crash or Ctrl-C gives a status above 2^31.
    return ctypes.c_int32(status).value


def _start_in(
    job: ctypes.c_void_p, command: list[str], environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    """The program joins the job before it runs, so that all of its children are born into it.

    This process stays out. If it joined, the program would also be held in the job of the launcher
    (cvops.exe, or a venv's python.exe), which ends every process in it when we exit.
    """
    child = subprocess.Popen(
        command, env=environment, close_fds=False, creationflags=_CREATE_SUSPENDED
    )
    try:
        handle = ctypes.c_void_p(_check(_kernel32.OpenProcess(_PROCESS_ALL_ACCESS, 0, child.pid)))
        _check(_kernel32.AssignProcessToJobObject(job, handle))
    except OSError:
        child.kill()
        raise
    ctypes.WinDLL("ntdll").NtResumeProcess(handle)  # Popen keeps no handle of the thread.
    return child


def _set_limits(job: ctypes.c_void_p, flags: int) -> None:
    limits = _JobLimits(flags=flags)
    _check(
        _kernel32.SetInformationJobObject(
            job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
        )
    )


def _check(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
