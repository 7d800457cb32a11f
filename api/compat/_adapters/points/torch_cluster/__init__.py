"""The searches and the grid of the package `torch_cluster`, as of its release 1.6.3."""

from cvops.compat import Adapter
from cvops.compat._adapters._shared.submodules import keep_functions_visible

_FUNCTIONS = f"{__name__}.functions"
# Each of these names a function of the package, and also the submodule that defines it.
_SHADOWED = "fps", "knn", "nearest", "radius"

adapter = Adapter(
    "torch_cluster",
    "`torch_cluster`'s searches and grid, if it is not installed.",
    replaceable=True,
)
# torch_geometric tests for the package in one file, and refuses to search without it in others.
adapter.package(
    "torch_cluster", contents=_FUNCTIONS, keeps_fallbacks=True, needed_by=["torch_geometric"]
)
adapter.package(
    *(f"torch_cluster.{name}" for name in (*_SHADOWED, "grid")),
    contents=_FUNCTIONS,
    part_of="torch_cluster",
)
keep_functions_visible(adapter, "torch_cluster", _SHADOWED)
