"""The launchers of the ops that sort points into cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, launch, working_dtype
from cvops.backends.cpu import backend


def _cells(points: Tensor, size: Sequence[float], limits: Sequence[float]) -> Tensor:
    if points.stride(1) != 1 or points.itemsize == 2:
        points = as_dense(points[:, :3], working_dtype(points))
    cells = points.new_empty(len(points), 3, dtype=torch.int32)
    launch("voxel_cells", points, cells, size=size, range=limits)
    return cells


def _fill(points: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    *grid, max_points, max_voxels = options
    cells = _cells(points, *grid)
    voxel_of_point = cells.new_empty(len(cells))
    opened = cells.new_empty(min(max_voxels, len(cells)), 3)
    count = launch("open_voxels", cells, voxel_of_point, opened)
    slots, counts = cells.new_empty(count, max_points), cells.new_empty(count)
    launch("fill_slots", voxel_of_point, slots, counts)
    return slots, opened[:count].clone(), counts


def _distinct(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups, first_rows, counts = (coors.new_empty(len(coors), dtype=torch.int32) for _ in range(3))
    count = launch("distinct_rows", as_dense(coors, torch.int64), groups, first_rows, counts)
    return coors.index_select(0, first_rows[:count]), groups, counts[:count].clone()


backend.register("voxel_cells", _cells)
backend.register("fill_voxels", _fill)
backend.register("distinct_cells", _distinct)
