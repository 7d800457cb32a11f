"""Which quadrilaterals hold which points."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.boxes._boxes import check_boxes
from cvops.registry import Operator
from cvops.registry.checks import asserted

__all__ = ["points_in_polygons"]


@asserted
def _check(points: Tensor, polygons: Tensor) -> None:
    check_boxes("points", points, 2, "B")
    check_boxes("polygons", polygons, 8, "M")


_operator = Operator(
    "points_in_polygons",
    "Tensor points, Tensor polygons",
    differentiable=(),
    check=_check,
    output=lambda a, b: a.new_empty(a.shape[0], b.shape[0], dtype=torch.float32),
)


def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """Tests every point against every quadrilateral, by the even-odd rule.

    Args:
        points: (B, 2) as (x, y).
        polygons: (M, 8), four corners as (x, y) in each row.

    Returns:
        (B, M) float32, with 1 where the point is inside and 0 elsewhere. A point on an edge is
        outside.

    Example:
        >>> square = torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]])
        >>> points_in_polygons(torch.tensor([[1.0, 1], [1, 2]]), square).tolist()
        [[1.0], [0.0]]
    """
    return _operator(points, polygons)
