"""Registers the ops that gather rows (N, C) by index or reduce them by group, with gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    double_backward_of_linear,
    launch,
    planned,
    register,
    working_dtype,
)

_gather, _sum_rows = planned("gather_rows"), planned("sum_rows")


def sum_rows(features: Tensor, groups: Tensor, count: int, is_wide: bool = False) -> Tensor:
    """Sums the rows of each of `count` groups, into the working dtype.

    `is_wide` accumulates float32 in float64.
    """
    return _sum_rows(features, groups, count, is_wide)


def _gather_backward(grad: Tensor, features: Tensor, indices: Tensor, _: Any) -> list[Tensor]:
    return [sum_rows(grad, indices, len(features))]


def _reduce_backward(
    grad: Tensor, features: Tensor, groups: Tensor, counts: Tensor, kind: str, _: Any
) -> list[Tensor]:
    if kind == "mean":
        grad = (grad.to(working_dtype(grad)) / counts.clamp(min=1)[:, None]).to(grad.dtype)
    if kind in ("sum", "mean"):
        return [_gather(grad, groups)]
    routed = new_output(features, features.shape)
    operands = features.contiguous(), as_indices(groups), grad.contiguous()
    launch("route_to_maxima", *operands, routed, kind=kind)
    return [routed]


register(
    "gather_rows", _gather, _gather_backward, double_backward=double_backward_of_linear(_gather)
)
register("reduce_rows", planned("reduce_rows"), _reduce_backward)
