from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import launch
from cvops.backends.common.voxels.voxels import cells_of
from cvops.backends.cuda import backend


def _fill(points: Tensor, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    size, limits, max_points, max_voxels = options
    cells = cells_of(points, size, limits)
    state = cells.new_empty(3, len(cells))
    count = min(launch("sort_by_cell", cells, state, size=size, range=limits), max_voxels)
    results = cells.new_empty(count, max_points), cells.new_empty(count, 3), cells.new_empty(count)
    launch("fill_slots", cells, state, *results)
    return results


backend.register("fill_voxels", _fill)
