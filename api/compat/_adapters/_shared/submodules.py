"""Serves packages in which a function has the name of the submodule that defines it."""

import importlib
from collections.abc import Collection
from types import ModuleType

from cvops.compat import Adapter


def keep_functions_visible(adapter: Adapter, package: str, names: Collection[str]) -> None:
    """Python binds a submodule to its package at the first import, which would hide the function.

    So the submodules are imported with the stand-in, and the functions are then bound again.
    """

    @adapter.patch(package)
    def import_submodules(module: ModuleType) -> None:
        for name in names if adapter.serves(module) else ():
            function = getattr(module, name)
            importlib.import_module(f"{package}.{name}")
            setattr(module, name, function)
