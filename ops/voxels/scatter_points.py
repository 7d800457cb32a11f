"""Pooling the points of each voxel, however many (Zhou et al., "Multi-View Fusion", 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from cvops.ops.core._arguments import describe
from cvops.ops.points._clouds import check_numbering
from cvops.ops.points._rows import reduce_rows
from cvops.registry import Operator
from cvops.registry.checks import INTEGER_DTYPES, check_tensor
from cvops.registry.tensors import unknown_size

__all__ = ["DynamicScatter", "dynamic_scatter"]

OUTSIDE = -1


def _check(coors: Tensor) -> None:
    check_numbering("coors", check_tensor("coors", coors, INTEGER_DTYPES, "N, D", None, None)[0])


def _check_marks(coors: Tensor) -> None:
    """Rejects a -1 that could mean either a real cell or a point to drop.

    If some coordinates are below -1, then -1 may be a real coordinate too. Only a row with -1 in
    all of its last three columns, as `voxelization` marks it, is then clearly one to drop.
    """
    if not (coors.numel() and coors.is_signed() and int(coors.min()) < OUTSIDE):
        return
    is_mark = coors == OUTSIDE
    is_unclear = is_mark.any(1) & ~is_mark[:, -3:].all(1)
    if is_unclear.any():
        row = int(is_unclear.nonzero()[0])
        raise ValueError(
            f"coors has {coors[row].tolist()} in row {row}, and elsewhere cells below -1. Since -1 "
            "marks a point to drop, expected no cell to have it; subtract coors.amin(0) from them"
        )


def _distinct(coors: Tensor) -> tuple[Tensor, ...]:
    count = unknown_size()
    numbers = (coors.new_empty(size, dtype=torch.int32) for size in (coors.shape[0], count))
    return coors.new_empty(count, coors.shape[1]), *numbers


# Returns the sorted distinct rows that have no entry of -1, each input row's index among those
# (or -1), and the number of input rows in each.
distinct_cells = Operator(
    "distinct_cells",
    "Tensor coors",
    differentiable=(),
    check=_check,
    check_values=_check_marks,
    output=_distinct,
    returns="(Tensor, Tensor, Tensor)",
    sized_by_values=True,
)


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: Literal["max", "sum", "mean"] = "max"
) -> tuple[Tensor, Tensor]:
    """Reduces the features of the points that share a cell, however many there are.

    Args:
        feats: the points' features (N, C).
        coors: the points' cells, (N, D) integers. A row with an entry of -1 is dropped, since that
            is how `voxelization` marks a point outside the grid. Coordinates below -1 are real
            cells. If there are any, a row with a -1 but not -1 in all of its last three columns is
            ambiguous, and raises a `ValueError`.
        reduce_type: "max", "sum" or "mean". A maximum's gradient goes to the first point that
            attains it, and a NaN gives NaN.

    Returns:
        The reduced features (V, C), and the V distinct cells (V, D) in lexicographic order.

    Example:
        >>> feats, coors = torch.tensor([[1.0], [2], [4]]), torch.tensor([[7], [3], [7]])
        >>> [each.tolist() for each in dynamic_scatter(feats, coors, "mean")]
        [[[2.0], [2.5]], [[3], [7]]]
    """
    cells, voxel_of_point, counts = distinct_cells(coors)
    return reduce_rows(feats, voxel_of_point, counts, reduce_type), cells


class DynamicScatter(nn.Module):
    """Pools the features of all the points in each voxel, as `dynamic_scatter` does.

    Use it after a `Voxelization` with `max_num_points=-1`, which gives each point's cell.

    Args:
        voxel_size: kept as an attribute for other code. The layer itself does not use it.
        point_cloud_range: likewise kept and not used, since `coors` already names the cells.
        average_points: whether to take the mean. Otherwise it takes the maximum.

    Shape:
        - Input: `points` (N, C), and integer `coors` (N, 3), or (N, 4) with the batch index first.
          The rows may be in any order, and those with a -1 are dropped.
        - Output: the voxels' features (V, C), and their sorted cells (V, 3) or (V, 4).

    State dict:
        It has no keys.

    Example:
        >>> layer = DynamicScatter((1, 1, 1), (0, 0, 0, 4, 4, 4), average_points=True)
        >>> coors = torch.tensor([[0, 0, 3], [0, 0, 1], [0, 0, 3], [-1, -1, -1]])
        >>> features, cells = layer(torch.tensor([[1.0], [2], [4], [9]]), coors)
        >>> features.tolist(), cells.tolist()
        ([[2.0], [2.5]], [[0, 0, 1], [0, 0, 3]])
    """

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the pooled features (V, C) of points (N, C), and the V distinct cells."""
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    forward_single = forward

    def extra_repr(self) -> str:
        return describe(self, "voxel_size", "point_cloud_range", "average_points")
