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
    """Among signed cells, -1 may be a cell too. Only `voxelization`'s whole mark is clear then."""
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


# The distinct rows with no entry of -1, in order; each row's place there or -1; their counts.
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
    """Reduces the features of the points that share a cell.

    Args:
        feats: (N, C).
        coors: (N, D) integers. A row with an entry of -1 is outside, as from `voxelization`, and
            is dropped. Lower cells are kept. Beside those, a row with -1 in only some of its last
            three columns might be a cell, and is an error.
        reduce_type: "max", "sum" or "mean". The maximum's gradient goes to the first point that
            attains it, and a NaN gives NaN.

    Returns:
        (V, C), and the distinct cells (V, D) in lexicographic order.

    Example:
        >>> feats, coors = torch.tensor([[1.0], [2], [4]]), torch.tensor([[7], [3], [7]])
        >>> [each.tolist() for each in dynamic_scatter(feats, coors, "mean")]
        [[[2.0], [2.5]], [[3], [7]]]
    """
    cells, voxel_of_point, counts = distinct_cells(coors)
    return reduce_rows(feats, voxel_of_point, counts, reduce_type), cells


class DynamicScatter(nn.Module):
    """`dynamic_scatter`'s mean or maximum as a layer.

    `voxel_size` and `point_cloud_range` are for other code: `coors` already names the cells.
    """

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """`coors` is (N, 3), or (N, 4) with the cloud's number first, in any order."""
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    forward_single = forward

    def extra_repr(self) -> str:
        return describe(self, "voxel_size", "point_cloud_range", "average_points")
