"""Tells the `cvops` command from a program that imports cvops."""

import os
import sys

_NEED_NO_OPS = ("", "run", "scan", "-h", "--help", "--version")


def needs_no_ops() -> bool:
    """Whether this process is a `cvops` command that can do without torch, which takes seconds.

    Python imports the package before any module in it, so the command has no earlier chance to
    say so itself.
    """
    if sys.argv[:1] == ["-m"]:  # Python is still importing the module that -m names.
        is_command = sys.orig_argv[-len(sys.argv)] in ("cvops", "-mcvops")
    else:
        is_command = os.path.basename("".join(sys.argv[:1])).lower() in ("cvops", "cvops.exe")
    return is_command and "".join(sys.argv[1:2]) in _NEED_NO_OPS
