"""The rivals that several families of workloads share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from cvops.tools.workloads import Function


def mmcv(name: str) -> Function:
    import mmcv.ops

    return getattr(mmcv.ops, name)


def plain_pytorch(formula: Function) -> dict[str, Callable[[], Function]]:
    return {"eager": lambda: formula, "compiled": partial(torch.compile, formula, dynamic=False)}


def clone(input: torch.Tensor, *_: object) -> torch.Tensor:
    """Shows what a copy costs, for comparison. It has no backward pass."""
    return input.detach().clone()
