"""The launchers of the ops that move rows (N, C)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_dense,
    double_backward_of_linear,
    launch,
    working_dtype,
)
from cvops.backends.cpu import backend


def _as_indices(indices: Tensor) -> Tensor:
    return as_dense(indices, torch.int32 if indices.dtype is torch.int32 else torch.int64)


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    output = new_output(features, (len(indices), features.shape[1]))
    launch("gather_rows", features.contiguous(), _as_indices(indices), output)
    return output


def _reduced(
    features: Tensor, groups: Tensor, count: int, divisors: Tensor | None, maximum: bool
) -> Tensor:
    """In the working dtype."""
    like = features.new_empty(0, dtype=working_dtype(features))
    output = new_output(like, (count, features.shape[1]))
    operands = features.contiguous(), _as_indices(groups), divisors
    launch("reduce_rows", *operands, output, maximum=maximum)
    return output


def _gather_backward(grad: Tensor, features: Tensor, indices: Tensor, _: Any) -> list[Tensor]:
    return [_reduced(grad, indices, len(features), None, False)]


def _reduce(features: Tensor, groups: Tensor, counts: Tensor, kind: str) -> Tensor:
    divisors = _as_indices(counts) if kind == "mean" else None
    return _reduced(features, groups, len(counts), divisors, kind == "max").to(features.dtype)


def _reduce_backward(
    grad: Tensor, features: Tensor, groups: Tensor, counts: Tensor, kind: str, _: Any
) -> list[Tensor]:
    if kind == "mean":
        grad = (grad.to(working_dtype(grad)) / counts.clamp(min=1)[:, None]).to(grad.dtype)
    if kind != "max":
        return [_gather(grad, groups)]
    features, groups = features.contiguous(), _as_indices(groups)
    maxima = _reduced(features, groups, len(counts), None, True)
    routed = new_output(features, features.shape).zero_()
    launch("route_to_maxima", features, groups, maxima, grad.contiguous(), routed)
    return [routed]


backend.register(
    "gather_rows", _gather, _gather_backward, double_backward=double_backward_of_linear(_gather)
)
backend.register("reduce_rows", _reduce, _reduce_backward)
