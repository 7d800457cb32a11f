"""Taking the features of chosen points."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._clouds import check_indices, check_numbering
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor

__all__ = ["gather_points"]


def _check(features: Tensor, indices: Tensor) -> None:
    batch, _, count = check_tensor("features", features, FLOAT_DTYPES, "B, C, N", None, None, None)
    check_tensor("indices", indices, INTEGER_DTYPES, "B, M", batch, None)
    check_numbering("features", count)


_operator = Operator(
    "gather_points",
    "Tensor features, Tensor indices",
    differentiable=("features",),
    check=_check,
    check_values=check_indices,
    output=lambda features, indices: features.new_empty(*features.shape[:2], indices.shape[1]),
    saves=("indices",),
)


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Takes the features of the chosen points of each cloud.

    Args:
        features: (B, C, N).
        indices: (B, M) integers in [0, N).

    Returns:
        (B, C, M), with gradients to the features.

    Example:
        >>> import torch
        >>> gather_points(torch.tensor([[[5.0, 6, 7]]]), torch.tensor([[2, 0]]))
        tensor([[[7., 5.]]])
    """
    return _operator(features, indices)


GatherPoints = function_form(gather_points)
