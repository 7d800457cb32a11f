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
_MAX_SIDE = 2**14


def _check(pts: Tensor, rois: Tensor, out_size: Sequence[int], max_pts_per_voxel: int) -> None:
    check_numbering("pts", check_tensor("pts", pts, FLOAT_DTYPES, "N, 3", None, 3)[0])
    check_tensor("rois", rois, FLOAT_DTYPES, "K, 7", None, 7)
    check_axes("out_size", out_size, 3, 1, _MAX_SIDE)
    check_range("max_pts_per_voxel", max_pts_per_voxel, 1, MAX_COUNT + 1)


def _pairs(pts: Tensor, rois: Tensor, out_size: Sequence[int], _: int) -> tuple[Tensor, ...]:
    count = unknown_size()
    pairs = (pts.new_empty(count, dtype=torch.int64) for _ in range(2))
    return *pairs, pts.new_empty(rois.shape[0] * math.prod(out_size), dtype=torch.int32)


# Returns the point and the cell of each kept (point, cell) pair, sorted by box and then by point,
# and each cell's number of points. A cell keeps one point fewer than `max_pts_per_voxel`, as in
# mmcv, whose first slot holds the count. `_pool` adds one to make up for that.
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
    """`RoIAwarePool3d` in the form of mmcv's autograd Function.

    Call `apply(rois, pts, pts_feature, out_size, max_pts_per_voxel, mode)`. The arguments are those
    of the layer, except that `mode` is 0 for the maximum or 1 for the mean.

    Shape:
        - Input: `rois` (K, 7), `pts` (N, 3) and `pts_feature` (N, C).
        - Output: (K, X, Y, Z, C), where `out_size` is (X, Y, Z).

    State dict:
        It is not a module, and has none.

    Example:
        >>> rois, pts = torch.tensor([[0.0, 0, 0, 2, 2, 2, 0]]), torch.full((2, 3), 0.5)
        >>> RoIAwarePool3dFunction.apply(rois, pts, torch.tensor([[1.0], [4]]), 1, 128, 1)
        tensor([[[[[2.5000]]]]])
    """

    apply = staticmethod(_pool)


class RoIAwarePool3d(nn.Module):
    """Divides each 3-D box into a grid of cells, and pools the features of each cell's points.

    This is the RoI-aware pooling of Part-A2. The grid is aligned with the box's own axes. Only the
    features get gradients.

    Args:
        out_size: the number of cells (X, Y, Z) along the box's axes, or one number for all three.
        max_pts_per_voxel: the most points that a cell pools. It takes the first ones.
        mode: "max" or "avg". An empty cell gives 0, and so does a maximum of minus infinity.

    Shape:
        - Input: `rois` (K, 7) as (x, y, z of the bottom, dx, dy, dz, angle in radians), `pts`
          (N, 3) and `pts_feature` (N, C).
        - Output: (K, X, Y, Z, C).

    State dict:
        It has no keys.

    Example:
        >>> rois = torch.tensor([[0.0, 0, 0, 4, 2, 2, 0]])  # from -2 to 2 along x
        >>> pts = torch.tensor([[-1.0, 0, 1], [1, 0, 1], [1.5, 0, 1]])
        >>> pooled = RoIAwarePool3d((2, 1, 1))(rois, pts, torch.tensor([[1.0], [2], [3]]))
        >>> pooled.shape, pooled.flatten().tolist()
        (torch.Size([1, 2, 1, 1, 1]), [1.0, 3.0])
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
        """Pools the features (N, C) of points (N, 3) in boxes (K, 7) into (K, X, Y, Z, C)."""
        return _pool(rois, pts, pts_feature, self.out_size, self.max_pts_per_voxel, self.mode)

    def extra_repr(self) -> str:
        return describe(self, "out_size", "max_pts_per_voxel", "mode")
