"""Pooling points on a grid within each proposal (Shi et al., "Part-A2", 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.points._clouds import MAX_COUNT, check_numbering
from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.registry import Operator
from cvops.registry.checks import (
    FLOAT_DTYPES,
    AssertedValueError,
    check_axes,
    check_range,
    check_tensor,
)
from cvops.registry.tensors import reshaped, unknown_size

__all__ = ["RoIAwarePool3d", "RoIAwarePool3dFunction"]

_MODES = "max", "avg"
_LONGEST_SIDE = 2**14


def _check(pts: Tensor, rois: Tensor, out_size: Sequence[int], max_pts_per_voxel: int) -> None:
    check_numbering("pts", check_tensor("pts", pts, FLOAT_DTYPES, "N, 3", None, 3)[0])
    check_tensor("rois", rois, FLOAT_DTYPES, "K, 7", None, 7)
    check_axes("out_size", out_size, 3, 1, _LONGEST_SIDE)
    check_range("max_pts_per_voxel", max_pts_per_voxel, 1, MAX_COUNT + 1)


def _pairs(pts: Tensor, rois: Tensor, out_size: Sequence[int], _: int) -> tuple[Tensor, ...]:
    count = unknown_size()
    pairs = (pts.new_empty(count, dtype=torch.int64) for _ in range(2))
    return *pairs, pts.new_empty(rois.shape[0] * math.prod(out_size), dtype=torch.int32)


# The kept pairs of a point and a cell, by box and then by point; and each cell's count. As in
# mmcv, whose first slot holds that count, a cell keeps one point fewer than `max_pts_per_voxel`.
points_of_box_cells = Operator(
    "points_of_box_cells",
    "Tensor pts, Tensor rois, int[3] out_size, int max_pts_per_voxel",
    differentiable=(),
    check=_check,
    output=_pairs,
    returns="(Tensor, Tensor, Tensor)",
    sized_by_values=True,
)


@fx.wrap
def _pool(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: Size,
    max_pts_per_voxel: int,
    mode: int,
) -> Tensor:
    if mode not in (0, 1):
        raise AssertedValueError(f"mode is {mode!r}; expected 0 for the maximum or 1 for the mean")
    check_range("max_pts_per_voxel", max_pts_per_voxel, 0, MAX_COUNT)
    size = per_axis(out_size, 3)
    points, cells, counts = points_of_box_cells(pts, rois, size, max_pts_per_voxel + 1)
    _, channels = check_tensor("pts_feature", pts_feature, FLOAT_DTYPES, "N, C", pts.shape[0], None)
    kind = "mean" if mode else "max_or_zero"
    pooled = reduce_rows(gather_rows(pts_feature, points), cells, counts, kind)
    return reshaped(pooled, (rois.shape[0], *size, channels))


class RoIAwarePool3dFunction:
    """`RoIAwarePool3d` as mmcv spells it: `apply(rois, pts, pts_feature, size, most, 0 or 1)`."""

    apply = staticmethod(_pool)


class RoIAwarePool3d(nn.Module):
    """Divides each box into cells, and pools the features of each cell's points.

    Args:
        out_size: the cells along (x, y, z), or one number for all three.
        max_pts_per_voxel: a cell keeps so many points, the first.
        mode: "max" or "avg". An empty cell gives 0. A maximum of minus infinity is 0 too.
    """

    def __init__(
        self, out_size: Size, max_pts_per_voxel: int = 128, mode: Literal["max", "avg"] = "max"
    ) -> None:
        super().__init__()
        if mode not in _MODES:
            raise AssertedValueError(f"mode is {mode!r}; expected 'max' or 'avg'")
        self.out_size, self.max_pts_per_voxel = out_size, max_pts_per_voxel
        self.mode = _MODES.index(mode)

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        """From boxes (K, 7), points (N, 3) and features (N, C), gives (K, x, y, z, C)."""
        return _pool(rois, pts, pts_feature, self.out_size, self.max_pts_per_voxel, self.mode)

    def extra_repr(self) -> str:
        return describe(self, "out_size", "max_pts_per_voxel", "mode")
