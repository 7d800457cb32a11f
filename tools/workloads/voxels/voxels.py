"""Voxelization for PointPillars (one scan), CenterPoint (ten) and dynamic pillars (six)."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.ops.voxels.voxelize import fill_voxels, voxel_cells, voxelization
from cvops.tools.workloads import Function, Workload, edited_neighbours, zero_half
from cvops.tools.workloads.points._scenes import street

_PILLARS = (0.16, 0.16, 4.0), (0.0, -39.68, -3.0, 69.12, 39.68, 1.0)
_CENTERPOINT = (0.1, 0.1, 0.2), (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0)


def _cells() -> tuple[Tensor]:
    scans = (voxel_cells(street(40_000), *_PILLARS) for _ in range(6))
    return (torch.cat([torch.nn.functional.pad(x, (1, 0), value=i) for i, x in enumerate(scans)]),)


def _by_unique(cells: Tensor) -> Any:
    return cells[(cells >= 0).all(1)].unique(dim=0, return_inverse=True, return_counts=True)


def _spconv() -> Function:
    """Returns spconv's voxelizer, which keeps its grid between calls."""
    utils: Any = importlib.import_module("spconv.pytorch.utils")
    build = cache(utils.PointToVoxel)

    def call(points: Tensor, size: Any, limits: Any, most_points: int, most_voxels: int) -> Any:
        return build(size, limits, points.shape[1], most_voxels, most_points, points.device)(points)

    return call


WORKLOADS = {
    "voxel_pillars": Workload(
        voxelization, lambda: (street(40_000, 4), *_PILLARS, 32, 16_000), {"spconv": _spconv}
    ),
    "voxel_centerpoint": Workload(
        voxelization, lambda: (street(270_000, 5), *_CENTERPOINT, 10, 120_000), {"spconv": _spconv}
    ),
    "voxel_search": Workload(
        fill_voxels, lambda: (street(40_000, 4), *_PILLARS, 32, 16_000), {}, True
    ),
    "voxel_dynamic": Workload(voxel_cells, lambda: (street(270_000, 5), *_CENTERPOINT), {}, True),
    "voxel_distinct": Workload(distinct_cells, _cells, {"eager": lambda: _by_unique}, True),
}
WORKLOADS |= edited_neighbours(
    WORKLOADS,
    "voxel_centerpoint",
    "points",
    padded=lambda x: x[len(x) // 2 :].zero_(),
    clumped=lambda x: x[::2].mul_(1e-3),
    outliers=lambda x: x[::100].mul_(1e6),
)
WORKLOADS |= edited_neighbours(WORKLOADS, "voxel_distinct", "coors", padded=zero_half)
