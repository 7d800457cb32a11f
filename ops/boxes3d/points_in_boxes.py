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
    """Finds the first 3-D box that contains each point.

    A point on a box's top or bottom face is inside it, and a point on a side face is not.

    Args:
        points: (B, N, 3).
        boxes: (B, K, 7) as (x, y, z of the bottom, dx, dy, dz, angle in radians).

    Returns:
        The boxes' indices, (B, N) int32, with -1 for a point in no box.

    Example:
        >>> box = torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0]]])
        >>> points_in_boxes_part(torch.tensor([[[0.0, 0, 1], [1, 0, 0.5]]]), box)
        tensor([[ 0, -1]], dtype=torch.int32)
    """
    return operator(points, boxes, False)


def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """Tests every point against every 3-D box, by the rule of `points_in_boxes_part`.

    `points_in_boxes_cpu` is another name for this function. Both run on any device.

    Args:
        points: (B, N, 3).
        boxes: (B, K, 7) as (x, y, z of the bottom, dx, dy, dz, angle in radians).

    Returns:
        (B, N, K) int32, with 1 where the box contains the point and 0 elsewhere.

    Example:
        >>> points_in_boxes_all(torch.zeros(1, 1, 3), torch.tensor([[[0.0, 0, 0, 2, 2, 1, 0]]]))
        tensor([[[1]]], dtype=torch.int32)
    """
    return operator(points, boxes, True)


points_in_boxes_cpu = points_in_boxes_all
