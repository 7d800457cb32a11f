"""The eleven extensions of mmdetection3d 0.17, and of its copies in BEVDet, BEVFusion and MapTR.

From 1.0.0rc1 on, mmdetection3d has none, and the adapter `mmcv` serves it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from cvops.compat import Adapter

adapter = Adapter("mmdet3d", "The extensions of mmdetection3d 0.17, BEVDet, BEVFusion and MapTR.")

for _name, _contents in {
    "iou3d.iou3d_cuda": "overlaps",
    "roiaware_pool3d.roiaware_pool3d_ext": "pooling",
    "voxel.voxel_layer": "voxels",
    "spconv.sparse_conv_ext": "sparse:FUNCTIONS",
    "ball_query.ball_query_ext": "points:BALL_QUERY",
    "knn.knn_ext": "points:KNN",
    "furthest_point_sample.furthest_point_sample_ext": "points:SAMPLING",
    "gather_points.gather_points_ext": "points:GATHERING",
    "group_points.group_points_ext": "points:GROUPING",
    "interpolate.interpolate_ext": "points:INTERPOLATION",
    "paconv.assign_score_withk_ext": "points:SCORES",
}.items():
    adapter.extension(f"mmdet3d.ops.{_name}", contents=f"{__name__}.{_contents}")
# BEVFusion imports this one, and only its radar encoder uses it.
adapter.extension("mmdet3d.ops.feature_decorator.feature_decorator_ext", contents={})

_KNOWN_CONVOLUTIONS, _KNOWN_TENSORS = {"d16ac6f059ed"}, {"357b608e4505"}


@adapter.patch("mmdet3d.ops.spconv.conv")
def _convolution(module: ModuleType) -> None:
    """The layer is mmcv's. cvops' `forward` spares it converting to and from lists of pairs."""
    adapter.require_known(module, ["SparseConvolution.forward"], _KNOWN_CONVOLUTIONS)
    from cvops.compat._adapters.libraries.mmcv.ops import BORROWED

    for name, ours in BORROWED["sparse_conv"]["SparseConvolution"].items():
        if name != "reset_parameters":
            adapter.replace(module.SparseConvolution, name, ours)


@adapter.patch("mmdet3d.ops.spconv.structure")
def _dense(module: ModuleType) -> None:
    adapter.require_known(module, ["SparseConvTensor.dense"], _KNOWN_TENSORS)
    import cvops

    adapter.replace(module.SparseConvTensor, "dense", cvops.SparseConvTensor.dense)


@adapter.during("mmdet3d.*.data_augment_utils")
@contextmanager
def _numba_errors(module: ModuleType) -> Iterator[None]:
    """The module imports `numba.errors`, which is `numba.core.errors` from numba 0.49 on."""
    if not find_spec("numba") or "numba.errors" in sys.modules or find_spec("numba.errors"):
        yield
        return
    sys.modules["numba.errors"] = import_module("numba.core.errors")
    try:
        yield
    finally:
        del sys.modules["numba.errors"]
