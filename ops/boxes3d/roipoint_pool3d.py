"""The points of each proposal (Shi et al., "PointRCNN", 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from cvops.ops.boxes3d.points_in_boxes import check_scenes
from cvops.ops.core._arguments import describe, joined
from cvops.ops.points._clouds import MAX_COUNT
from cvops.ops.points._rows import gather_rows
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor
from cvops.registry.tensors import reshaped

__all__ = ["RoIPointPool3d", "RoIPointPool3dFunction"]


def _check(points: Tensor, boxes: Tensor, num_sampled_points: int) -> None:
    check_scenes(points, boxes)
    check_range("num_sampled_points", num_sampled_points, 1, MAX_COUNT)


# Returns (B, K, S): the first S points in each box, as indices into the flattened batch. If a box
# has fewer, they repeat cyclically. If it has none, its entries are -1.
points_of_boxes = Operator(
    "points_of_boxes",
    "Tensor points, Tensor boxes, SymInt num_sampled_points",
    differentiable=(),
    check=_check,
    output=lambda points, boxes, count: points.new_empty(
        *boxes.shape[:2], count, dtype=torch.int64
    ),
)


@fx.wrap
def _pool(
    points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int = 512
) -> tuple[Tensor, Tensor]:
    indices = points_of_boxes(points, boxes3d, num_sampled_points)
    check_tensor("point_features", point_features, FLOAT_DTYPES, "B, N, C", *points.shape[:2], None)
    rows = joined([points, point_features], 2).flatten(0, 1)
    pooled = gather_rows(rows, indices.flatten())
    return reshaped(pooled, (*indices.shape, rows.shape[1])), (indices[..., 0] < 0).int()


class RoIPointPool3dFunction:
    """`RoIPointPool3d` in the form of mmcv's autograd Function.

    Call `apply(points, point_features, boxes3d, num_sampled_points=512)`. The arguments are those
    of the layer.

    Shape:
        - Input: `points` (B, N, 3), `point_features` (B, N, C) and `boxes3d` (B, K, 7).
        - Output: (B, K, num_sampled_points, 3 + C), and (B, K) int32 with 1 for an empty box.

    State dict:
        It is not a module, and has none.

    Example:
        >>> points, boxes = torch.zeros(1, 1, 3), torch.tensor([[[0.0, 0, 0, 2, 2, 2, 0]]])
        >>> pooled, empty = RoIPointPool3dFunction.apply(points, torch.ones(1, 1, 1), boxes, 2)
        >>> pooled[0, 0].tolist(), empty.tolist()
        ([[0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, 1.0]], [[0]])
    """

    apply = staticmethod(_pool)


class RoIPointPool3d(nn.Module):
    """Collects a fixed number of points, with their features, from each 3-D box, as in PointRCNN.

    It takes a box's first points in index order. If there are too few, they repeat cyclically.
    Coordinates are copied as they are, and not moved into the box's frame.

    Args:
        num_sampled_points: the number of points for each box, S.

    Shape:
        - Input: `points` (B, N, 3), `point_features` (B, N, C), and `boxes3d` (B, K, 7) as (x, y, z
          of the bottom, dx, dy, dz, angle in radians).
        - Output: coordinates and features (B, K, S, 3 + C), in the wider of their two dtypes, and
          flags (B, K) in int32. An empty box has the flag 1, and rows of zeros.

    State dict:
        It has no keys.

    Example:
        >>> points = torch.tensor([[[0.0, 0, 1], [5, 0, 1], [0.5, 0, 1]]])
        >>> boxes = torch.tensor([[[0.0, 0, 0, 2, 2, 2, 0], [9, 9, 0, 2, 2, 2, 0]]])
        >>> pooled, empty = RoIPointPool3d(3)(points, torch.tensor([[[1.0], [2], [3]]]), boxes)
        >>> pooled[0, :, :, 3].tolist(), empty.tolist()
        ([[1.0, 3.0, 1.0], [0.0, 0.0, 0.0]], [[0, 1]])
    """

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(
        self, points: Tensor, point_features: Tensor, boxes3d: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns each box's points and features (B, K, S, 3 + C), and which boxes are empty."""
        return _pool(points, point_features, boxes3d, self.num_sampled_points)

    def extra_repr(self) -> str:
        return describe(self, "num_sampled_points")
