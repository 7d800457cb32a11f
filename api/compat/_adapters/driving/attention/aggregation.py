"""`deformable_aggregation_ext`, of SparseDrive and the third version of Sparse4D."""

from __future__ import annotations

from torch import Tensor

import cvops
from cvops.compat import Declined
from cvops.compat._adapters._shared.gradients import gradients

__all__ = ["deformable_aggregation_backward", "deformable_aggregation_forward"]


def _check_version(value: Tensor) -> None:
    """Sparse4D's second version has an extension of this name, with an axis for the cameras."""
    if value.dim() != 3:
        raise Declined(f"its features have the shape {tuple(value.shape)}, and not (N, S, C)")


def deformable_aggregation_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    _check_version(value)
    return cvops.deformable_aggregation(value, shapes, starts, locations, weights)


def deformable_aggregation_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    value_grad: Tensor,
    locations_grad: Tensor,
    weights_grad: Tensor,
) -> None:
    _check_version(value)
    found = gradients("deformable_aggregation", grad, value, shapes, starts, locations, weights)
    for out, gradient in zip((value_grad, locations_grad, weights_grad), found, strict=True):
        out.add_(gradient)
