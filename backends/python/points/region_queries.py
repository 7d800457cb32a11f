"""The voxel and cylinder queries in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import chunks, first_true_indices
from cvops.registry.tensors import common_dtype


def _rounded(dtype: torch.dtype, *values: float) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _rows_in_windows(table: Tensor, cells: Tensor, max_range: Sequence[int]) -> Tensor:
    """Returns the table's entries around each cell, (M, window), with -1 where there is none."""
    scenes = cells[:, 0, None, None, None]
    is_inside = (scenes >= 0) & (scenes < len(table))
    places = scenes.clamp(0, len(table) - 1)
    for axis, (size, reach) in enumerate(zip(table.shape[1:], max_range), 1):
        # A window that sticks out of the grid is slid inside, and the voxels that it gains are
        # masked.
        length = min(2 * reach + 1, size)
        middles = cells[:, axis, None, None, None].clamp(-reach - 1, size + reach)
        steps = torch.arange(length, device=cells.device).view(-1, *[1] * (3 - axis))
        coordinates = (middles - reach).clamp(0, size - length) + steps
        is_inside = is_inside & ((coordinates - middles).abs() <= reach)
        places = places * size + coordinates
    return torch.where(is_inside, table.flatten()[places].long(), -1).flatten(1)


def _voxel_query(
    points: Tensor,
    table: Tensor,
    queries: Tensor,
    cells: Tensor,
    radius: float,
    max_range: Sequence[int],
    count: int,
) -> Tensor:
    hits = points.new_full((len(queries), count), -1, dtype=torch.int32)
    if points.numel() == 0 or table.numel() == 0:
        return hits
    dtype, table = common_dtype(points, queries), table.contiguous()
    points, queries = points.to(dtype), queries.to(dtype)
    limit = min(_rounded(dtype, radius).square().item(), torch.finfo(dtype).max)
    window = math.prod(min(2 * reach + 1, size) for reach, size in zip(max_range, table.shape[1:]))
    for part in chunks(len(queries), 4 * window + count, points):
        rows = _rows_in_windows(table, cells[part].long(), max_range)
        differences = points[rows.clamp(0, len(points) - 1)] - queries[part, None]
        x, y, z = (differences[..., c] for c in range(3))
        is_hit = (rows >= 0) & (rows < len(points)) & (x * x + y * y + z * z <= limit)
        places = first_true_indices(is_hit, count)
        hits[part] = F.pad(rows, (1, 0), value=-1).gather(1, places + 1).int()
    return hits


def _cylinder_query(
    points: Tensor,
    centres: Tensor,
    rotations: Tensor,
    radius: float,
    min_height: float,
    max_height: float,
    count: int,
) -> Tensor:
    dtype = torch.promote_types(common_dtype(points, centres), rotations.dtype)
    points, centres, rotations = (x.to(dtype) for x in (points, centres, rotations))
    limit = _rounded(dtype, radius).square().item()
    low, high = _rounded(dtype, min_height, max_height).tolist()
    hits = points.new_empty(*centres.shape[:2], count, dtype=torch.int32)
    for part in chunks(centres.shape[1], len(points) * (4 * points.shape[1] + count), points):
        # The product is written out, so that every backend rounds alike.
        x, y, z = (points[:, None, :, c] - centres[:, part, c, None] for c in range(3))
        r = rotations[:, part, :, :, None]
        u, v, w = (x * r[:, :, 0, c] + y * r[:, :, 1, c] + z * r[:, :, 2, c] for c in range(3))
        is_hit = (v * v + w * w < limit) & (u > low) & (u < high)
        hits[:, part] = first_true_indices(is_hit, count).int()
    return hits


backend.register("voxel_query", _voxel_query)
backend.register("cylinder_query", _cylinder_query)
