"""The search of PointNet++'s feature propagation."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points.knn import nearest

__all__ = ["three_nn"]


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """For each target (B, n, C), the three nearest of source (B, m, C), as `knn` finds them.

    Returns:
        Distances in target's dtype, with no gradient, and int32 indices; each (B, n, 3). A spare
        slot has infinity and 0.

    Example:
        >>> import torch
        >>> three_nn(torch.zeros(1, 1, 2), torch.tensor([[[3.0, 4], [1, 0]]]))
        (tensor([[[1., 5., inf]]]), tensor([[[1, 0, 0]]], dtype=torch.int32))
    """
    indices, squares = nearest(source, target, 3)
    return squares.sqrt().to(target.dtype), indices


ThreeNN = function_form(three_nn)
