"""The searches and the grid of the package `torch_cluster`, as of its release 1.6.3."""

import importlib
from types import ModuleType

from cvops.compat import Adapter

_FUNCTIONS = f"{__name__}.functions"
# Each of these names a function of the package, and also the submodule that defines it.
_SHADOWED = "fps", "knn", "nearest", "radius"

adapter = Adapter("torch_cluster", "`torch_cluster`'s searches and grid, if it is not installed.")
adapter.package("torch_cluster", contents=_FUNCTIONS)
adapter.package(
    *(f"torch_cluster.{name}" for name in (*_SHADOWED, "grid")),
    contents=_FUNCTIONS,
    part_of="torch_cluster",
)


@adapter.patch("torch_cluster")
def import_shadowed_modules(package: ModuleType) -> None:
    """Python binds a submodule to its package at the first import, which would hide a function."""
    for name in _SHADOWED if adapter.serves(package) else ():
        function = getattr(package, name)
        importlib.import_module(f"torch_cluster.{name}")
        setattr(package, name, function)
