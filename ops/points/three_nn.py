"""The search of PointNet++'s feature propagation."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points.knn import nearest

__all__ = ["three_nn"]


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the three source points nearest to each target point, as `knn` does.

    Args:
        target: (B, n, C), the points to search from.
        source: (B, m, C), the points to search among.

    Returns:
        The distances (not squared) in the dtype of `target`, and int32 indices. Both are (B, n, 3),
        nearest first, with no gradient. If there are too few source points, the remaining entries
        have an infinite distance and the index 0.

    Example:
        >>> import torch
        >>> three_nn(torch.zeros(1, 1, 2), torch.tensor([[[3.0, 4], [1, 0]]]))
        (tensor([[[1., 5., inf]]]), tensor([[[1, 0, 0]]], dtype=torch.int32))
    """
    indices, squares = nearest(source, target, 3)
    return squares.sqrt().to(target.dtype), indices


ThreeNN = function_form(three_nn)
