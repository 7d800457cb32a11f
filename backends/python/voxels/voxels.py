"""Voxelization in plain PyTorch, by sorting the points by cell."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry import operators
from cvops.registry.tensors import widened


def _cells(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Tensor:
    xyz = widened(points[:, :3])
    numbers = torch.tensor([*voxel_size, *coors_range], dtype=xyz.dtype, device="cpu")
    size, low, high = numbers.view(3, 3)
    extent = (high - low) / size
    grid = extent.floor() + (extent % 1 >= 0.5)  # Adding a half to the extent could round it up.
    # The divisor is a tensor because on CUDA torch divides by a number by multiplying with its
    # reciprocal, which can move a point on a cell's face into another cell.
    cells = ((xyz - low.to(xyz)) / size.to(xyz)).floor()
    is_inside = ((cells >= 0) & (cells < grid.to(xyz))).all(1, keepdim=True)
    return torch.where(is_inside, cells, -1).int().flip(1).contiguous()


def _segments(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the valid rows stably, which splits them into segments of equal rows.

    It returns the rows' indices in lexicographic order, the segment of each, and where each segment
    starts.
    """
    order = (coors.long() != -1).all(1).nonzero()[:, 0]
    for column in reversed(coors.unbind(1)):
        order = order[column[order].sort(stable=True, dim=0)[1]]
    rows = coors[order]
    is_first = torch.cat([rows.new_ones(min(len(rows), 1)) > 0, (rows[1:] != rows[:-1]).any(1)])
    return order, is_first.cumsum(0) - 1, is_first.nonzero()[:, 0]


def _lengths(starts: Tensor, total: int) -> Tensor:
    return torch.cat([starts, starts.new_full((1,), total)])[1:] - starts


def _distinct(coors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    operators()["distinct_cells"].check_values(coors)  # on every device, as it synchronises anyway
    order, segments, starts = _segments(coors)
    voxel_of_point = segments.new_full((len(coors),), -1).scatter(0, order, segments)
    return (
        coors[order[starts]].contiguous(),
        voxel_of_point.int(),
        _lengths(starts, len(order)).int(),
    )


def _fill(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    cells = _cells(points, voxel_size, coors_range)
    order, _, starts = _segments(cells)
    opened = order[starts].argsort()[: min(max_voxels, len(starts))]
    counts = _lengths(starts, len(order))[opened].clamp(max=max_points)
    starts, slots = starts[opened], torch.arange(max_points, device=points.device)
    taken = order[(starts[:, None] + slots).clamp(max=len(order) - 1)]
    return torch.where(slots < counts[:, None], taken, -1).int(), cells[order[starts]], counts.int()


backend.register("voxel_cells", _cells)
backend.register("fill_voxels", _fill)
backend.register("distinct_cells", _distinct)
