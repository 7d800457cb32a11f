"""What each Python process of the program does as it starts, and as it exits.

Neither the ops nor torch are imported until the program imports a module that cvops serves. So the
program can still set the variables that torch reads at import, and helper processes start quickly.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from cvops._usage import FOLDERS, record
from cvops.compat import adapters, install, observers
from cvops.tools.wrapper import settings


def start(empty_package: ModuleType) -> None:
    """The `sitecustomize` of any version of cvops calls this, so it keeps its name and argument.

    Args:
        empty_package: a `cvops` whose `__init__.py` has not run, and so has not imported torch.
    """
    vars(empty_package)["__getattr__"] = partial(_from_the_real_package, empty_package)
    if FOLDERS:
        if os.environ.get(settings.OUTERMOST_PYTHON) == "":
            os.environ[settings.OUTERMOST_PYTHON] = str(os.getpid())
        observers.append(_record_event)
        # The first handler to be registered is the last to run.
        atexit.register(_finish, empty_package)
        if "--multiprocessing-fork" in sys.argv:  # The "spawn" method has started this process.
            __import__("multiprocessing.process")
            _watch_worker(empty_package)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=partial(_watch_worker, empty_package))
    # The options may name an adapter that only the environment of `cvops run` has.
    chosen = {x: [y for y in settings.read_list(x) if y in adapters()] for x in settings.LISTS}
    install(**chosen)
    if device := os.environ.get(settings.DEVICE):
        from cvops.compat.device import install as redirect_cuda

        redirect_cuda(device)


def _from_the_real_package(empty_package: ModuleType, name: str) -> Any:
    """An adapter's file that begins with `import cvops.compat` keeps the empty package."""
    package = import_module("cvops")
    if package is empty_package:
        raise AttributeError(f"cvops.{name} is not available while Python starts")
    return getattr(package, name)


def _record_event(event: str, adapter: str, subject: str, reason: str) -> None:
    if (event, adapter) != ("applied", "device"):  # That one supplies no op.
        record(event, subject, adapter, reason)


def _finish(empty_package: ModuleType) -> None:
    sys.modules.setdefault("cvops", empty_package)
    error = _uncaught_exception()
    if isinstance(error, Exception):
        _record_failure(error)
    # This reports while the caller still waits, which the watcher of `posix` cannot do.
    if os.environ.get(settings.OUTERMOST_PYTHON) == str(os.getpid()):
        from cvops.tools.wrapper import report

        if settings.is_the_program():
            report.close(FOLDERS[0])
        else:  # A shell script has started this Python, and may start others.
            report.update(FOLDERS[0])
    # After an uncaught Ctrl-C, Python ends by SIGINT, which stops a shell's loop. It remembers only
    # how the last string that it evaluated ended, and importing a namedtuple evaluates one.
    if type(error) is KeyboardInterrupt:
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _uncaught_exception() -> BaseException | None:
    """Python keeps the one that ended the program, but so do its prompt and pytest for others."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or traceback.tb_frame.f_back or hasattr(sys, "ps1"):
        return None
    return getattr(sys, "last_value", None)


def _watch_worker(empty_package: ModuleType) -> None:
    """multiprocessing prints a worker's exception itself, and may run no exit handler."""
    if not (module := sys.modules.get("multiprocessing.process")):
        return
    bootstrap = module.BaseProcess._bootstrap

    def watching_bootstrap(process: Any, *args: Any, **kwargs: Any) -> int:
        run = process.run

        def watched_run() -> None:
            try:
                run()
            except Exception as error:
                sys.modules.setdefault("cvops", empty_package)
                _record_failure(error)
                raise

        process.run = watched_run
        return bootstrap(process, *args, **kwargs)

    if bootstrap.__module__ != __name__:
        module.BaseProcess._bootstrap = watching_bootstrap


def _record_failure(error: Exception) -> None:
    from cvops.tools.wrapper.failures import diagnose

    if diagnosis := diagnose(error):
        script = os.path.basename("".join(sys.argv[:1]))
        record("failed", script if script.endswith(".py") else "a Python process", *diagnosis)
