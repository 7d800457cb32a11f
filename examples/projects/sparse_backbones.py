"""OpenPCDet's VoxelBackBone8x or Pointcept's SpUNet, by the clone, on the stand-in for spconv."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from _compare import compare

from cvops.tools.workloads.points._scenes import room, street


def import_alone(name: str) -> Any:
    """Without its packages' `__init__` files, which want other extensions."""
    for package in Path(*name.split(".")).parents[:-1]:
        module = sys.modules[".".join(package.parts)] = ModuleType(".".join(package.parts))
        module.__path__ = [str(package.resolve())]
    return importlib.import_module(name)


if Path("pcdet").exists():
    cells = (street(40_000, 3) + torch.tensor([0, 40, 3])) / torch.tensor([0.05, 0.05, 0.1])
    grid = np.array([1408, 1600, 40])
    cells = cells[((cells >= 0) & (cells < torch.tensor(grid))).all(1)].int().unique(dim=0)
    sites = torch.nn.functional.pad(cells.flip(1), (1, 0))
    model = import_alone("pcdet.models.backbones_3d.spconv_backbone").VoxelBackBone8x({}, 4, grid)
    batch = {"voxel_features": torch.randn(len(sites), 4), "voxel_coords": sites, "batch_size": 1}
    compare("VoxelBackBone8x", model, lambda: model(batch)["encoded_spconv_tensor"].dense(), None)
else:
    points = room(20_000)
    cells = ((points - points.amin(0)) / 0.05).int().unique(dim=0)
    model = import_alone("pointcept.models.sparse_unet.spconv_unet_v1m1_base").SpUNetBase(6, 20)
    batch = {
        "grid_coord": cells,
        "feat": torch.randn(len(cells), 6),
        "offset": torch.tensor([len(cells)]),
    }
    compare("SpUNet", model, lambda: model(batch), None)
