"""Python imports this as it starts, in a program run by `cvops run` and in all that it starts.

It imports neither cvops nor torch until mmcv or transformers is wanted, so a program can still set
the variables that torch reads at import, and helper processes start as fast as ever.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec


class _InstallOnFirstImport:
    def __init__(self) -> None:
        self.waiting = {"mmcv", "transformers"}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        self.waiting.remove(name)
        if find_spec("cvops") is None:  # a Python of another environment
            return None
        importlib.import_module(f"cvops.compat.{name}").install()
        return find_spec(name)  # again, so that the new hook sees it


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _InstallOnFirstImport())
    _run_the_one_that_this_hides()
