"""The smallest rectangle around a point set."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.boxes._boxes import check_boxes
from cvops.registry import Operator

__all__ = ["min_area_polygons"]

_operator = Operator(
    "min_area_polygons",
    "Tensor pointsets",
    differentiable=(),
    check=lambda pointsets: check_boxes("pointsets", pointsets, 18, "N"),
    output=lambda pointsets: pointsets.new_empty(pointsets.shape[0], 8),
)


def min_area_polygons(pointsets: Tensor) -> Tensor:
    """Finds the rotated rectangle of least area around each set of nine points.

    Args:
        pointsets: (N, 18), nine points as (x, y) in each row.

    Returns:
        The rectangles' corners (N, 8), with no gradient. They are zeros if a point is not finite.

    Example:
        >>> import torch
        >>> min_area_polygons(torch.tensor([[0.0, 0, 3, 0, 0, 2] * 3]))
        tensor([[3., 0., 0., 0., 0., 2., 3., 2.]])
    """
    return _operator(pointsets)
