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


# Each box's first points as rows of all clouds, repeated in turn to fill (B, K, S); or -1 for none.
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
    """`RoIPointPool3d` as mmcv spells it: `apply(points, point_features, boxes3d, count)`."""

    apply = staticmethod(_pool)


class RoIPointPool3d(nn.Module):
    """Takes each box's first so many points. If it has fewer, they repeat in turn."""

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(
        self, points: Tensor, point_features: Tensor, boxes3d: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes (B, N, 3), (B, N, C), and boxes (B, K, 7) as `points_in_boxes_part` does.

        Returns coordinates and features, (B, K, S, 3 + C), in the wider of their dtypes; and
        (B, K) int32: 1 where a box is empty, and its rows are zeros.
        """
        return _pool(points, point_features, boxes3d, self.num_sampled_points)

    def extra_repr(self) -> str:
        return describe(self, "num_sampled_points")
