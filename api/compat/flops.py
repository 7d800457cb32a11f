"""Gives the ops' counts of multiply-adds to fvcore's and mmengine's FLOP counters.

torch's own `FlopCounterMode` needs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch

from cvops.compat import _import_hook
from cvops.registry import operators

__all__ = ["install"]

# This maps each counter's module to the name of its table of formulas, whose keys are the node
# kinds of a TorchScript trace.
_TABLES = {
    "fvcore.nn.flop_count": "_DEFAULT_SUPPORTED_OPS",
    "mmengine.analysis.complexity_analysis": "_DEFAULT_SUPPORTED_FLOP_OPS",
}


def install() -> None:
    """Teaches cvops' ops to the FLOP counters that are created from now on.

    It imports neither package, and a second call is harmless.
    """
    _import_hook.install("flops")


def _patch(module: ModuleType) -> None:
    table = getattr(module, _TABLES[module.__name__])
    for name, op in operators().items():
        if op.multiply_adds:
            table.setdefault(f"cvops::{name}", partial(_count, op.multiply_adds))


def _count(multiply_adds: Callable[..., int], inputs: list[Any], outputs: list[Any]) -> int:
    """These counters call a multiply-add one FLOP."""
    return multiply_adds(*map(_argument, inputs[:-1]))  # the last is the backend


def _argument(value: Any) -> Any:
    """Converts a traced value to an argument. A tensor becomes a meta tensor of its shape."""
    if value.isCompleteTensor():
        return torch.empty(value.type().sizes(), device="meta")
    if value.node().kind() == "prim::ListConstruct":
        return [_argument(item) for item in value.node().inputs()]
    return value.toIValue()
