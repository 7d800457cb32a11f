"""Launchers of the voxel and cylinder queries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.native import as_dense, as_indices, launch, register
from cvops.registry.tensors import common_dtype


def _voxel_query(
    points: Tensor,
    table: Tensor,
    queries: Tensor,
    cells: Tensor,
    radius: float,
    max_range: Sequence[int],
    count: int,
) -> Tensor:
    dtype = common_dtype(points, queries)
    if table.dtype is torch.int64:  # An entry beyond int32 must not wrap around to a real row.
        table = table.clamp(-1, len(points))
    hits = points.new_empty(len(queries), count, dtype=torch.int32)
    voxels = as_dense(points, dtype), as_dense(table, torch.int32)
    asked = as_dense(queries, dtype), as_indices(cells)
    launch("voxel_query", *voxels, *asked, hits, radius=radius, max_range=max_range)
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
    hits = points.new_empty(*centres.shape[:2], count, dtype=torch.int32)
    tensors = *(as_dense(x, dtype) for x in (points.mT, centres, rotations)), hits
    launch("cylinder_query", *tensors, radius=radius, min_height=min_height, max_height=max_height)
    return hits


register("voxel_query", _voxel_query)
register("cylinder_query", _cylinder_query)
