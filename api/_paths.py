"""The short paths of the ops' modules, which programs import from and stored pickles name."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType

from cvops.registry.families import import_families


def declare_ops() -> None:
    """Imports every `cvops.ops.FAMILY.NAME`, and makes it `cvops.ops.NAME` too.

    One that has `__all__` is the counterpart of `mmcv.ops.NAME`, and also becomes `cvops.NAME`.
    """
    for module in import_families("cvops.ops"):
        name = module.__name__.rpartition(".")[2]
        for package in ("cvops.ops", "cvops") if hasattr(module, "__all__") else ("cvops.ops",):
            if sys.modules.setdefault(f"{package}.{name}", module) is not module:
                raise ImportError(f"{module.__name__} has the name of another module in {package}")
            vars(sys.modules[package]).setdefault(name, module)  # a function of that name stays


def lazy_submodules(package: str, *names: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for the package, which imports each of these when it is first named."""

    def import_submodule(name: str) -> ModuleType:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return import_submodule
