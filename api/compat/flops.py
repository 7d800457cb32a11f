"""Gives the ops' counts of multiply-adds to fvcore's and mmengine's FLOP counters.

torch's own `FlopCounterMode` needs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cvops.compat._adapters.libraries.flops import adapter
from cvops.registry import operators

__all__ = ["install"]


def install() -> None:
    """Teaches cvops' ops to the FLOP counters that are created from now on.

    It imports neither package, and a second call is harmless.
    """
    adapter.install()


def _formulas() -> dict[str, Callable[..., int]]:
    """Returns a formula for each kind of node that the ops leave in a TorchScript trace."""
    return {
        f"cvops::{name}": partial(_count, op.multiply_adds)
        for name, op in operators().items()
        if op.multiply_adds
    }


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
