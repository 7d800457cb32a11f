"""Registers the plans of the ops that reduce groups of rows, or take their softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import planned, register

_MAX_ROWS, _MAX_AXES = 2**30, 8


def _refuse(input: Tensor, index: Any, offsets: Any, num_groups: int, dim: int, *_: Any) -> Any:
    shape = input.shape
    if len(shape) > _MAX_AXES or shape[dim] > _MAX_ROWS:
        return "it takes at most 2^30 rows and 8 axes"
    return None


def _backward_of(op: str) -> Callable[..., list[Tensor]]:
    """Only `input` has a gradient, so the plan does not take `needs`, the last argument."""
    run = planned(f"{op}_backward")
    return lambda *args: [run(*args[:-1])]


for _op in "reduce_groups", "group_softmax":
    register(_op, planned(_op), _backward_of(_op), _refuse)
for _op in "reduce_integer_groups", "group_winners":
    register(_op, planned(_op), refuse=_refuse)
