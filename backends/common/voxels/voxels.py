"""Launchers that find each point's voxel cell, and the distinct cells among them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, as_indices, launch, register, working_dtype
from cvops.registry import operators


def cells_of(points: Tensor, size: Sequence[float], limits: Sequence[float]) -> Tensor:
    """Returns each point's cell as (z, y, x), or -1 in all three if it is outside the grid."""
    if points.stride(1) != 1 or points.itemsize == 2:
        points = as_dense(points[:, :3], working_dtype(points))
    cells = points.new_empty(len(points), 3, dtype=torch.int32)
    launch("voxel_cells", points, cells, size=size, range=limits)
    return cells


def _distinct(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sorted distinct rows, each input row's group, and each group's size."""
    groups, first_rows, counts = (coors.new_empty(len(coors), dtype=torch.int32) for _ in range(3))
    rows = as_indices(coors) if coors.is_cuda else as_dense(coors, torch.int64)
    count, has_negative = launch("distinct_rows", rows, groups, first_rows, counts)
    if has_negative:  # On a GPU nothing has checked the values yet, so this raises the error.
        operators()["distinct_cells"].check_values(coors)
    distinct = coors.new_empty(count, coors.shape[1])
    launch(
        "gather_rows",
        rows if rows.dtype is coors.dtype else coors.contiguous(),
        first_rows,
        distinct,
    )
    return distinct, groups, counts[:count].clone()


register("voxel_cells", cells_of)
register("distinct_cells", _distinct)
