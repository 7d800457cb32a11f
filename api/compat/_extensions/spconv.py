"""What the stand-ins for the modules of `spconv` and `cumm` hold."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cvops.compat import spconv
from cvops.compat.spconv import _rulebooks, _version_1, core, modules, ops, pool, tables
from cvops.ops.polygons.box_iou_quadri import box_iou_quadri


class View:
    """A stand-in for cumm's tensor, which wraps a NumPy array, or a torch tensor on a GPU."""

    def __init__(self, array: np.ndarray | Tensor) -> None:
        self._array = array.numpy() if isinstance(array, Tensor) and array.is_cpu else array

    def as_tensor(self) -> Tensor:
        if isinstance(self._array, Tensor):
            return self._array
        return torch.from_numpy(np.require(self._array, requirements=["C", "W"]))

    def numpy(self) -> np.ndarray:
        if isinstance(self._array, Tensor):
            raise ValueError("the tensor is on a GPU; call cpu() before numpy()")
        return self._array

    numpy_view = numpy

    def cpu(self) -> View:
        return View(self.as_tensor().cpu())

    def cuda(self) -> View:
        return View(self.as_tensor().cuda())

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dim(self, axis: int) -> int:
        return self._array.shape[axis]


class _Point2Voxel:
    """spconv's voxel generators for cumm's tensors, which run `PointToVoxel`."""

    _axes: int

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._axes:
            raise ValueError(
                f"{type(self).__name__}: vsize_xyz is {vsize_xyz}; expected {self._axes} numbers"
            )
        self._options = vsize_xyz, coors_range_xyz, max_num_points_per_voxel, max_num_voxels
        self._columns = num_point_features

    def _voxelizer(self, device: torch.device | str) -> spconv.PointToVoxel:
        size, bounds, max_points, max_voxels = self._options
        return spconv.PointToVoxel(size, bounds, self._columns, max_voxels, max_points, device)

    @property
    def grid_size(self) -> list[int]:
        return self._voxelizer("cpu").grid_size

    def _voxelize(self, points: Any, empty_mean: bool) -> tuple[View, ...]:
        # The points are cumm's own tensor if cumm is installed and spconv is not.
        cloud = (points if isinstance(points, View) else View(points.numpy())).as_tensor()
        return tuple(map(View, self._voxelizer(cloud.device)(cloud, empty_mean=empty_mean)))


class _OnCPU(_Point2Voxel):
    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[View, ...]:
        return self._voxelize(points, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[View, ...]:
        return self._voxelize(points, empty_mean=True)


class _OnGPU(_Point2Voxel):
    def point_to_voxel_hash(
        self, points: Any, clear_voxels: bool = True, empty_mean: bool = False, stream_int: int = 0
    ) -> tuple[View, ...]:
        """It runs on torch's current stream, which `View.cpu` waits for."""
        return self._voxelize(points, empty_mean)


_GENERATORS = {
    name: type(name, (base,), {"_axes": axes, "__module__": __name__})
    for device, base in (("CPU", _OnCPU), ("GPU", _OnGPU))
    for axes in (1, 2, 3, 4)
    for name in [f"Point2Voxel{device}{axes}d"]
}
globals().update(_GENERATORS)  # where a pickle finds them


def _quadrilaterals(corners: np.ndarray) -> Tensor:
    return View(corners).as_tensor().reshape(-1, 8)


def rbbox_iou(
    box_corners: np.ndarray,
    qbox_corners: np.ndarray,
    standup_iou: np.ndarray,
    standup_thresh: float,
) -> np.ndarray:
    """The IoU of boxes with corners (N, 4, 2). It is 0 unless `standup_iou > standup_thresh`."""
    iou = box_iou_quadri(_quadrilaterals(box_corners), _quadrilaterals(qbox_corners)).numpy()
    return np.where(standup_iou > standup_thresh, iou, 0)


def rbbox_intersection(
    box_corners: np.ndarray,
    qbox_corners: np.ndarray,
    standup_iou: np.ndarray,
    standup_thresh: float,
) -> np.ndarray:
    """`rbbox_iou` for the areas of the intersections."""
    boxes = _quadrilaterals(box_corners)
    shares = box_iou_quadri(boxes, _quadrilaterals(qbox_corners), "iof")
    # A quadrilateral's area is half the cross product of its diagonals.
    x1, y1, x2, y2 = (boxes[:, 4:] - boxes[:, :4]).unbind(1)
    areas = shares * (x1 * y2 - x2 * y1).abs()[:, None] / 2
    return np.where(standup_iou > standup_thresh, areas.numpy(), 0)


def _public(*parts: ModuleType) -> dict[str, Any]:
    return {name: getattr(part, name) for part in parts for name in part.__all__}


# spconv's modules import each other's names, and programs take a name from any of them.
LAYERS = {
    **_public(spconv, core, modules, pool, tables),
    "IndiceData": _rulebooks.IndiceData,
    "ImplicitGemmIndiceData": _rulebooks.ImplicitGemmIndiceData,
}
del LAYERS["convert_state_dict"]
PYTORCH = {**LAYERS, "__path__": [str(Path(__file__).with_name("spconv_int8"))]}
VERSION_1 = {**LAYERS, **_public(_version_1)}
VERSION_1_OPS = {
    name: getattr(ops, name)
    for name in ("ConvAlgo", "get_conv_output_size", "get_deconv_output_size")
}
TOP_LEVEL = {
    **_public(_version_1),
    **{
        name: LAYERS[name]
        for name in (
            *("ConvAlgo", "SparseConvTensor", "SparseModule", "SparseSequential", "Identity"),
            *("ToDense", "RemoveGrid", "SparseMaxPool2d", "SparseMaxPool3d"),
            *("AddTable", "ConcatTable", "JoinTable"),
        )
    },
    "__version__": "2.3.8",
    "SPCONV_VERSION_NUMBERS": [2, 3, 8],
}
CORE = {"ConvAlgo": spconv.ConvAlgo}
TOOLS = {"CUDAKernelTimer": core.CUDAKernelTimer}
UTILS = {
    **_GENERATORS,
    "nullcontext": nullcontext,
    "rbbox_iou": rbbox_iou,
    "rbbox_intersection": rbbox_intersection,
}
TENSORVIEW = {
    "from_numpy": View,
    "Tensor": View,
    "gemm": SimpleNamespace(Activation=core.Activation),
}
TENSORVIEW_BINDINGS = {"Activation": core.Activation}
