"""Which 3-D boxes hold which points."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.points._clouds import check_cloud
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_tensor

__all__ = ["points_in_boxes_all", "points_in_boxes_cpu", "points_in_boxes_part"]


@asserted
def check_scenes(points: Tensor, boxes: Tensor, *_: object) -> None:
    batch = check_cloud("points", points, None, 3)[0]
    check_tensor("boxes", boxes, FLOAT_DTYPES, "B, K, 7", batch, None, 7)


def _membership(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    shape = (*points.shape[:2], boxes.shape[1]) if every_box else points.shape[:2]
    return points.new_empty(shape, dtype=torch.int32)


operator = Operator(
    "points_in_boxes",
    "Tensor points, Tensor boxes, bool every_box",
    differentiable=(),
    check=check_scenes,
    output=_membership,
)


def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """The first box that holds each point. A box's top and bottom are inside it, and its sides not.

    Args:
        points: (B, N, 3).
        boxes: (B, K, 7) as (x, y, z of the bottom, dx, dy, dz, angle in radians).

    Returns:
        (B, N) int32, with -1 for none.

    Example:
        >>> box = torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0]]])
        >>> points_in_boxes_part(torch.tensor([[[0.0, 0, 1], [1, 0, 0.5]]]), box)
        tensor([[ 0, -1]], dtype=torch.int32)
    """
    return operator(points, boxes, False)


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """`points_in_boxes_part` for every pair: (B, N, K) int32, of ones and zeros.

    Example:
        >>> points_in_boxes_all(torch.zeros(1, 1, 3), torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0]]]))
        tensor([[[1]]], dtype=torch.int32)
    """
    return operator(points, boxes, True)


points_in_boxes_cpu = points_in_boxes_all
