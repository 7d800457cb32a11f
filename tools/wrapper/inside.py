"""What each Python process of the program does as it starts, and as it exits.

Neither the ops nor torch are imported until the program imports a module that cvops serves. So the
program can still set the variables that torch reads at import, and helper processes start quickly.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from types import ModuleType

from cvops._usage import FOLDERS
from cvops.compat import install
from cvops.tools.wrapper import settings


def start(empty_package: ModuleType) -> None:
    """The `sitecustomize` of any version of cvops calls this, so it keeps its name and argument.

    Args:
        empty_package: a `cvops` whose `__init__.py` has not run, and so has not imported torch.
    """
    if FOLDERS:
        if os.environ.get(settings.OUTERMOST_PYTHON) == "":
            os.environ[settings.OUTERMOST_PYTHON] = str(os.getpid())
        # The first handler to be registered is the last to run.
        atexit.register(_report, empty_package)
    install(**{option: settings.read_list(option) for option in settings.LISTS})
    if device := os.environ.get(settings.DEVICE):
        from cvops.compat.device import install as redirect_cuda

        redirect_cuda(device)


def _report(empty_package: ModuleType) -> None:
    """Reports while the caller still waits, which the watcher of `posix` cannot do."""
    if os.environ.get(settings.OUTERMOST_PYTHON) != str(os.getpid()):
        return
    sys.modules.setdefault("cvops", empty_package)
    from cvops.tools.wrapper import report

    if settings.is_the_program():
        report.close(FOLDERS[0])
    else:  # A shell script has started this Python, and may start others.
        report.update(FOLDERS[0])
    # After an uncaught Ctrl-C, Python ends by SIGINT, which stops a shell's loop. It remembers only
    # how the last string that it evaluated ended, and importing a namedtuple evaluates one.
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
