"""What the stand-ins for the modules of `spconv` and `cumm` hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cvops.compat import spconv
from cvops.ops.sparse._sequential import takes_sparse_tensors
from cvops.ops.voxels.voxelize import voxelization


class View:
    """A stand-in for cumm's tensor, which only wraps a NumPy array."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def numpy(self) -> np.ndarray:
        return self._array

    numpy_view = numpy


class Point2VoxelCPU3d:
    """spconv's CPU voxel generator, which runs `cvops.voxelization`."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._options = vsize_xyz, coors_range_xyz, max_num_points_per_voxel, max_num_voxels
        self._columns = num_point_features

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[View, ...]:
        cloud = torch.from_numpy(np.require(points.numpy(), np.float32, ["C", "W"]))
        if cloud.shape[1:] != (self._columns,):
            raise ValueError(
                f"point_to_voxel: points has shape {tuple(cloud.shape)}; "
                f"expected (N, num_point_features={self._columns})"
            )
        return tuple(View(each.numpy()) for each in voxelization(cloud, *self._options))


LAYERS = {name: getattr(spconv, name) for name in spconv.__all__ if name != "convert_state_dict"}
MODULES = {**LAYERS, "is_spconv_module": takes_sparse_tensors}
TOP_LEVEL = {"__version__": "2.3.8", "ConvAlgo": spconv.ConvAlgo}
UTILS = {"Point2VoxelCPU3d": Point2VoxelCPU3d}
TENSORVIEW = {"from_numpy": View, "Tensor": View}
