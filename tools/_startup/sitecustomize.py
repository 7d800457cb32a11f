"""Installs the hooks as Python starts, in a program under `cvops run` and in its child processes.

cvops and torch are not imported until the program imports a package that has a hook. So a program
can still set the variables that torch reads at import, and helper processes start no slower.
"""

from __future__ import annotations

import atexit
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from typing import Any


def _install_hooks() -> None:
    cvops = find_spec("cvops")
    folder = os.path.join(os.path.dirname(cvops.origin), "compat") if cvops and cvops.origin else ""
    if not folder or not os.path.exists(os.path.join(folder, "_table.py")):
        return  # This Python belongs to an environment without cvops.
    # These modules are loaded under their real names, so that `import cvops` later reuses them.
    table, _, hook = (_load(folder, name) for name in ("_table", "_stand_in", "_import_hook"))
    without = os.environ.get("CVOPS_RUN_WITHOUT", "").split(",")
    hook.replacing.update(os.environ.get("CVOPS_RUN_REPLACE", "").split())
    added = os.environ.get("CVOPS_RUN_ADD", "").split()
    hook.install(*(name for name in table.HOOKS if name not in without), *added)


def _load(folder: str, name: str) -> Any:
    spec: Any = spec_from_file_location(f"cvops.compat.{name}", os.path.join(folder, f"{name}.py"))
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _report(log: str, pid: int) -> None:
    """Prints which ops ran. Each process logs its first use of an op on each backend."""
    if os.getpid() != pid or not os.path.exists(log):
        return
    with open(log) as lines:
        uses = sorted({tuple(line.split()) for line in lines})
    os.remove(log)
    ops: dict[str, list[str]] = {}
    for backend, op in uses:
        ops.setdefault(backend, []).append(op)
    ran = [f"{', '.join(names)} ran on the {backend} backend" for backend, names in ops.items()]
    print(f"cvops: {'; '.join(ran) or 'no op ran'}", file=sys.__stderr__, flush=True)


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if os.environ.get("CVOPS_RUN_PID") == str(os.getpid()):
        atexit.register(_report, os.environ["CVOPS_RUN_LOG"], os.getpid())
    _install_hooks()
    _run_shadowed_sitecustomize()
