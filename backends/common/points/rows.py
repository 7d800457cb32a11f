"""Launchers of the ops that gather rows (N, C) by index, or reduce them by group."""

from __future__ import annotations

from typing import Any

from torch import Tensor, are_deterministic_algorithms_enabled

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    double_backward_of_linear,
    launch,
    register,
    working_dtype,
)


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    output = new_output(features, (len(indices), features.shape[1]))
    launch("gather_rows", features.contiguous(), as_indices(indices), output)
    return output


def scatter_reduce(
    features: Tensor,
    groups: Tensor,
    count: int,
    divisors: Tensor | None,
    kind: str,
    is_wide: bool = False,
) -> Tensor:
    """Reduces the rows of each of `count` groups, and divides by `divisors` if they are given.

    The result has the working dtype, except that CUDA's "max_or_zero" has the features', because
    that kernel converts only the few groups that have rows. `is_wide` accumulates float32 in
    float64, which a mean of large map coordinates needs.
    """
    is_narrowed = kind == "max_or_zero" and features.is_cuda
    like = features if is_narrowed else features.new_empty(0, dtype=working_dtype(features))
    output = new_output(like, (count, features.shape[1]))
    operands = features.contiguous(), as_indices(groups), divisors
    deterministic = are_deterministic_algorithms_enabled()
    launch("reduce_rows", *operands, output, kind=kind, deterministic=deterministic, wide=is_wide)
    return output


def _gather_backward(grad: Tensor, features: Tensor, indices: Tensor, _: Any) -> list[Tensor]:
    return [scatter_reduce(grad, indices, len(features), None, "sum")]


def _reduce(features: Tensor, groups: Tensor, counts: Tensor, kind: str) -> Tensor:
    divisors = as_indices(counts) if kind == "mean" else None
    return scatter_reduce(features, groups, len(counts), divisors, kind, is_wide=True).to(
        features.dtype
    )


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
register("reduce_rows", _reduce, _reduce_backward)
