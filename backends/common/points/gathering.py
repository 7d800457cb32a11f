"""Registers the plans of the ops that read features (B, C, N) at indices, and their gradients."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import double_backward_of_linear, planned, register

_gather, _gradients = planned("gather_points"), planned("gather_points_backward")


def _gather_backward(grad: Tensor, features: Tensor, indices: Tensor, _: Any) -> list[Tensor]:
    return [_gradients(grad, features, indices, None, True, False)[0]]


def _interpolation_backward(
    grad: Tensor, features: Tensor, indices: Tensor, weight: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    return list(_gradients(grad, features, indices, weight, *needs))


register(
    "gather_points", _gather, _gather_backward, double_backward=double_backward_of_linear(_gather)
)
register("three_interpolate", planned("three_interpolate"), _interpolation_backward)
