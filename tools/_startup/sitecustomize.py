"""Python imports this as it starts, in a program run by `cvops run` and in all that it starts.

It imports neither cvops nor torch before a package that it hooks, so a program can still set the
variables that torch reads at import, and helper processes start as fast as ever.
"""

from __future__ import annotations

import copy
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

# By package, the module of cvops.compat that hooks it.
_HOOKS = {"mmcv": "mmcv", "transformers": "transformers", "fvcore": "flops"}


class _InstallAfterImport:
    """Not when a package is merely looked for, which torch does while it is half imported."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        # Without cvops, this is a Python of another environment.
        if name not in _HOOKS or find_spec("cvops") is None:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, *where)) and spec.loader:
                spec.loader = loader = copy.copy(spec.loader)
                vars(loader)["exec_module"] = partial(_execute, loader.exec_module, name)
                return spec
        return None


def _execute(exec_module: Callable[[ModuleType], None], name: str, module: ModuleType) -> None:
    exec_module(module)
    importlib.import_module(f"cvops.compat.{_HOOKS[name]}").install()


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InstallAfterImport())
    _run_the_one_that_this_hides()
