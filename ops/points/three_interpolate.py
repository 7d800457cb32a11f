"""The weighted sums of PointNet++'s feature propagation."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.core._arguments import function_form, linear_in_first
from cvops.ops.points._clouds import check_indices, check_numbering
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor

__all__ = ["three_interpolate"]


def _check(features: Tensor, indices: Tensor, weight: Tensor) -> None:
    batch, _, count = check_tensor("features", features, FLOAT_DTYPES, "B, C, N", None, None, None)
    shape = check_tensor("indices", indices, INTEGER_DTYPES, "B, M, K", batch, None, None)
    check_tensor("weight", weight, FLOAT_DTYPES, "B, M, K", *shape)
    check_numbering("features", count)


_operator = Operator(
    "three_interpolate",
    "Tensor features, Tensor indices, Tensor weight",
    differentiable=("features", "weight"),
    check=_check,
    check_values=check_indices,
    output=lambda features, indices, _: features.new_empty(*features.shape[:2], indices.shape[1]),
    saves=linear_in_first,
    multiply_adds=lambda features, indices, _: features.shape[1] * indices.numel(),
)


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Interpolates features at M new points, each as a weighted sum over K known points.

    Args:
        features: (B, C, N), the features of the known points.
        indices: (B, M, K) integers in [0, N), usually from `three_nn`, where K is 3.
        weight: (B, M, K). It gets a gradient, as the features do.

    Returns:
        (B, C, M), in the dtype of `features`.

    Example:
        >>> import torch
        >>> indices, weight = torch.tensor([[[0, 1, 1]]]), torch.tensor([[[0.5, 0.25, 0.25]]])
        >>> three_interpolate(torch.tensor([[[2.0, 4]]]), indices, weight)
        tensor([[[3.]]])
    """
    return _operator(features, indices, weight)


ThreeInterpolate = function_form(three_interpolate)
