"""The package `torch_scatter`, as of its release 2.1.2."""

import sys
from types import ModuleType

from cvops.compat import Adapter
from cvops.compat._adapters._shared.submodules import keep_functions_visible

_NAMES = f"{__name__}.names"
# Each of these names a function of the package, and also the submodule that defines it.
_SHADOWED = "scatter", "segment_coo", "segment_csr"
_COMPOSITE = "composite", "composite.logsumexp", "composite.softmax", "composite.std"

adapter = Adapter("torch_scatter", "`torch_scatter`, if it is not installed.", replaceable=True)
adapter.package("torch_scatter", contents=f"{_NAMES}:TOP_LEVEL", keeps_fallbacks=True)
adapter.package(
    *(f"torch_scatter.{name}" for name in (*_SHADOWED, *_COMPOSITE, "utils")),
    contents=f"{_NAMES}:FUNCTIONS",
    part_of="torch_scatter",
)
keep_functions_visible(adapter, "torch_scatter", _SHADOWED)


@adapter.patch("torch_geometric.typing")
def keep_geometric_on_its_own_path(module: ModuleType) -> None:
    """Leaves torch_geometric in the state that it has when torch_scatter is absent.

    This matters if the program has imported the stand-in first, or has asked for it by `--add`.
    torch_geometric's own reductions differ in ties, NaN and infinities, and can be scripted.
    """
    if adapter.serves(sys.modules.get("torch_scatter")) and "WITH_TORCH_SCATTER" in vars(module):
        vars(module).update(WITH_TORCH_SCATTER=False, torch_scatter=object)
