"""The FLOP counters of fvcore and mmengine."""

from __future__ import annotations

from types import ModuleType

from cvops.compat import Adapter, Declined

adapter = Adapter("flops", "The ops' multiply-adds, for the FLOP counters of fvcore and mmengine.")

# This maps each counter's module to the name of its table of formulas, whose keys are the node
# kinds of a TorchScript trace.
_TABLES = {
    "fvcore.nn.flop_count": "_DEFAULT_SUPPORTED_OPS",
    "mmengine.analysis.complexity_analysis": "_DEFAULT_SUPPORTED_FLOP_OPS",
}


@adapter.patch(*_TABLES)
def _add_formulas(module: ModuleType) -> None:
    table = vars(module).get(_TABLES[module.__name__])
    if table is None:
        raise Declined("this version has no table of formulas")
    from cvops.compat.flops import _formulas

    for kind, formula in _formulas().items():
        if kind not in table:
            adapter.replace(table, kind, formula)
