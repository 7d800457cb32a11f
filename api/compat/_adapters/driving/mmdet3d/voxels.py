"""`voxel_layer`, which is an ancestor of mmcv's functions for voxels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.compat._adapters.driving.mmdet3d.conventions import convention
from cvops.compat._adapters.libraries.mmcv.extension_points import (
    dynamic_point_to_voxel_backward,
    dynamic_point_to_voxel_forward,
    dynamic_voxelize_forward,
    hard_voxelize_forward,
)

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize",
    "hard_voxelize",
]


def _is_x_first() -> bool:
    """Cells are (z, y, x) in mmdetection3d and BEVDet, and (x, y, z) in BEVFusion and MapTR."""
    orders = {"coors_offset[0]=c_z;": False, "coors_offset[0]=c_x;": True}
    return convention("voxel", "voxelization_cuda.cu", orders)


def _grid(size: Sequence[float], bounds: Sequence[float]) -> tuple[Tensor, Tensor]:
    return (
        torch.as_tensor(size, dtype=torch.float32, device="cpu"),
        torch.as_tensor(bounds, dtype=torch.float32, device="cpu"),
    )


def dynamic_voxelize(
    points: Tensor, cells: Tensor, size: Sequence[float], bounds: Sequence[float], axes: int = 3
) -> None:
    is_x_first = _is_x_first()
    dynamic_voxelize_forward(points, *_grid(size, bounds), cells, axes)
    if is_x_first:
        cells.copy_(cells.flip(1))


def hard_voxelize(
    points: Tensor,
    voxels: Tensor,
    cells: Tensor,
    counts: Tensor,
    size: Sequence[float],
    bounds: Sequence[float],
    max_points: int,
    max_voxels: int,
    axes: int = 3,
    deterministic: bool = True,
) -> int:
    is_x_first, found = _is_x_first(), torch.zeros((), dtype=torch.int64, device="cpu")
    outputs = voxels, cells, counts, found
    hard_voxelize_forward(points, *_grid(size, bounds), *outputs, max_points, max_voxels, axes)
    if is_x_first:
        cells.copy_(cells.flip(1))
    return int(found)
