"""The CPU's launcher of hard voxelization, which numbers the voxels through a hash table."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.native import launch
from cvops.backends.common.voxels.voxels import cells_of
from cvops.backends.cpu import backend


def _fill(
    points: Tensor, size: Sequence[float], limits: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    cells = cells_of(points, size, limits)
    voxel_of_point = cells.new_empty(len(cells))
    cell_of_voxel = cells.new_empty(min(max_voxels, len(cells)), 3)
    (count,) = launch("open_voxels", cells, voxel_of_point, cell_of_voxel)
    slots, counts = cells.new_empty(count, max_points), cells.new_empty(count)
    launch("fill_slots", voxel_of_point, slots, counts)
    return slots, cell_of_voxel[:count].clone(), counts


backend.register("fill_voxels", _fill)
