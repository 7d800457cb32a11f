"""Starts cvops' hooks in each Python of a program under `cvops run`.

That Python may be an old one, or belong to another environment. So this file uses no recent syntax,
and leaves the work to whichever cvops that Python has.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec


def _start_cvops() -> None:
    spec = find_spec("cvops")
    folder = os.path.dirname(spec.origin or "") if spec else ""
    if not (spec and folder and os.path.exists(os.path.join(folder, "_usage.py"))):
        _record_that_cvops_is_absent()
        return
    # The package's __init__.py imports torch. An empty package lets its torch-free modules be
    # imported first, and the program's own `import cvops` later finds them in sys.modules.
    empty = module_from_spec(spec)
    sys.modules.setdefault("cvops", empty)
    try:
        import_module("cvops.tools.wrapper.inside").start(empty)
    finally:
        if sys.modules["cvops"] is empty:
            del sys.modules["cvops"]


def _record_that_cvops_is_absent() -> None:
    for folder in filter(os.path.isdir, os.environ.get("CVOPS_RUN_LOG", "").split(os.pathsep)):
        if os.access(folder, os.W_OK):
            with open(os.path.join(folder, str(os.getpid()) + ".log"), "a") as log:
                log.write(ascii(("unhooked", sys.executable)) + "\n")


def _run_shadowed_sitecustomize() -> None:
    """Hides every cvops' start-up folder meanwhile, since that module may look for the next too."""
    ending = os.path.join("tools", "_startup")
    ours = [(i, x) for i, x in enumerate(sys.path) if os.path.normpath(x).endswith(ending)]
    for index, _ in reversed(ours):
        del sys.path[index]
    try:
        spec = PathFinder.find_spec("sitecustomize")
        if spec and spec.loader:
            sys.modules["sitecustomize"] = module = module_from_spec(spec)
            spec.loader.exec_module(module)
    finally:
        for index, folder in ours:
            sys.path.insert(index, folder)


if __name__ == "sitecustomize":
    try:
        _start_cvops()
    finally:
        _run_shadowed_sitecustomize()
