"""CUDA's launcher of hard voxelization, which numbers the voxels by sorting the points."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.native import launch
from cvops.backends.common.voxels.voxels import cells_of
from cvops.backends.cuda import backend


def _fill(
    points: Tensor, size: Sequence[float], limits: Sequence[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    cells = cells_of(points, size, limits)
    state = cells.new_empty(3, len(cells))
    (occupied,) = launch("sort_by_cell", cells, state, size=size, range=limits)
    count = min(occupied, max_voxels)
    results = cells.new_empty(count, max_points), cells.new_empty(count, 3), cells.new_empty(count)
    launch("fill_slots", cells, state, *results)
    return results


backend.register("fill_voxels", _fill)
