"""Launchers of the ops that read features (B, C, N) at indices: gather and interpolate."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, are_deterministic_algorithms_enabled

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_dense,
    double_backward_of_linear,
    launch,
    register,
    working_dtype,
)


def _as_int32(indices: Tensor) -> Tensor:
    """Converts to int32. Nothing has checked a GPU's indices, so they must not wrap into range."""
    if indices.dtype is torch.int64 and indices.is_cuda:
        indices = indices.clamp(-1, 2**31 - 1)
    return as_dense(indices, torch.int32)


def _terms(features: Tensor, indices: Tensor, weight: Tensor | None) -> tuple[Any, ...]:
    weight = weight if weight is None else as_dense(weight, working_dtype(features))
    return _as_int32(indices), weight


def _forward(features: Tensor, indices: Tensor, weight: Tensor | None = None) -> Tensor:
    output = new_output(features, (*features.shape[:2], indices.shape[1]))
    if weight is not None and weight.numel() == 0:
        return output.zero_()
    launch("gather_points", features.contiguous(), *_terms(features, indices, weight), output)
    return output


def _feature_gradient(grad: Tensor, features: Tensor, indices: Tensor, weight: Any) -> Tensor:
    sums = new_output(features, features.shape)
    operands = grad.contiguous(), *_terms(features, indices, weight), sums
    launch("scatter_to_points", *operands, deterministic=are_deterministic_algorithms_enabled())
    return sums


def _weight_gradient(grad: Tensor, features: Tensor, indices: Tensor) -> Tensor:
    sums = features.new_empty(indices.shape, dtype=working_dtype(features))
    rows, upstream = features.mT.contiguous(), grad.mT.contiguous()
    launch("weight_gradient", rows, _as_int32(indices), upstream, sums)
    return sums


def _interpolation_backward(
    grad: Tensor, features: Tensor, indices: Tensor, weight: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    return [
        _feature_gradient(grad, features, indices, weight) if needs[0] else None,
        _weight_gradient(grad, features, indices) if needs[1] else None,
    ]


register(
    "gather_points",
    _forward,
    lambda grad, features, indices, _: [_feature_gradient(grad, features, indices, None)],
    double_backward=double_backward_of_linear(_forward),
)
register("three_interpolate", _forward, _interpolation_backward)
