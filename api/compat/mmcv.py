"""Runs programs written for mmcv on cvops, given the pure-Python package mmcv-lite.

mmcv's layers stay, since models find them by class and by registry. The functions that they call
become cvops'.
"""

from __future__ import annotations

import importlib
import inspect
import math
import sys
from types import ModuleType
from typing import Any

from torch import Tensor, nn

import cvops
from cvops.compat import _import_hook
from cvops.compat._extensions.attention import attend_in_order
from cvops.compat._patching import rebind, replace_forward
from cvops.ops.boxes.nms import NMSop, SoftNMSop
from cvops.ops.boxes3d import iou3d
from cvops.ops.convolution._old_keys import read_old_keys_for
from cvops.ops.core._arguments import Size, function_form, per_axis

__all__ = ["install"]

# For each module that is patched, what its rebound names were.
_originals: dict[str, dict[str, Any]] = {}


def install() -> list[str]:
    """Supplies `mmcv._ext` if it is missing, and puts cvops under each op that it has.

    It may be called before or after mmcv is imported. A second call does nothing. Returns the
    full names rebound so far.
    """
    _import_hook.install("mmcv", "flops")
    return sorted(f"{module}.{name}" for module, names in _originals.items() for name in names)


def _modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """DyHead and GLIP pass an offset and mask larger than the result, and were trained so."""
    geometry = per_axis(stride), per_axis(padding), per_axis(dilation)
    if input.dim() == offset.dim() == mask.dim() == 4 and min(geometry[0]) > 0:
        axes = zip(input.shape[2:], weight.shape[2:], *geometry)
        sides = [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]
        offset, mask = _start_of_each_image(offset, sides), _start_of_each_image(mask, sides)
    return cvops.modulated_deform_conv2d(
        input, offset, mask, weight, bias, *geometry, groups, deform_groups
    )


def _start_of_each_image(planes: Tensor, sides: list[int]) -> Tensor:
    """What mmcv reads, which is no crop. Planes that are too small are left to be refused."""
    images, channels, height, width = planes.shape
    if [height, width] == sides or min(sides) < 1 or height * width < math.prod(sides):
        return planes
    return planes.flatten(1)[:, : channels * math.prod(sides)].reshape(images, channels, *sides)


def _same(*names: str) -> dict[str, Any]:
    return {name: getattr(cvops, name) for name in names}


def _all_but_layers(name: str) -> dict[str, Any]:
    module = importlib.import_module(f"cvops.ops.{name}")
    offered = {each: getattr(module, each) for each in module.__all__}
    return {
        each: x
        for each, x in offered.items()
        if not (isinstance(x, type) and issubclass(x, nn.Module))
    }


def _with_class(name: str, class_name: str) -> dict[str, Any]:
    """A function, and the autograd Function whose `apply` it is in mmcv."""
    return {name: getattr(cvops, name), class_name: function_form(getattr(cvops, name))}


_WHOLE = (
    "active_rotated_filter",
    "bezier_align",
    "border_align",
    "box_iou_quadri",
    "contour_expand",
    "convex_iou",
    "correlation",
    "diff_iou_rotated",
    "filtered_lrelu",
    "min_area_polygons",
    "pixel_group",
    "points_in_polygons",
    "prroi_pool",
    "riroi_align_rotated",
    "rotated_feature_align",
    "sparse_functional",
    "sparse_ops",
)
# For each module of mmcv.ops that cvops covers, what its names become.
REBINDINGS: dict[str, dict[str, Any]] = {
    "assign_score_withk": _with_class("assign_score_withk", "AssignScoreWithK"),
    "ball_query": _with_class("ball_query", "BallQuery"),
    "chamfer_distance": _with_class("chamfer_distance", "ChamferDistanceFunction"),
    "furthest_point_sample": {
        **_with_class("furthest_point_sample", "FurthestPointSampling"),
        **_with_class("furthest_point_sample_with_dist", "FurthestPointSamplingWithDist"),
    },
    "gather_points": _with_class("gather_points", "GatherPoints"),
    "group_points": _with_class("grouping_operation", "GroupingOperation"),
    "knn": _with_class("knn", "KNN"),
    "points_in_boxes": _same("points_in_boxes_all", "points_in_boxes_cpu", "points_in_boxes_part"),
    "points_sampler": _same("furthest_point_sample", "furthest_point_sample_with_dist"),
    "roiaware_pool3d": _same("RoIAwarePool3dFunction"),
    "roipoint_pool3d": _same("RoIPointPool3dFunction"),
    "scatter_points": _with_class("dynamic_scatter", "_DynamicScatter"),
    "three_interpolate": _with_class("three_interpolate", "ThreeInterpolate"),
    "three_nn": _with_class("three_nn", "ThreeNN"),
    "voxelize": _with_class("voxelization", "_Voxelization"),
    "bbox": _same("bbox_overlaps"),
    "bias_act": _same("bias_act"),
    "box_iou_rotated": _same("box_iou_rotated"),
    "carafe": {
        **_same("carafe", "CARAFEFunction"),
        "carafe_naive": cvops.carafe,
        "CARAFENaiveFunction": cvops.CARAFEFunction,
    },
    "deform_conv": _same("deform_conv2d", "DeformConv2dFunction"),
    "deform_roi_pool": _same("deform_roi_pool", "DeformRoIPoolFunction"),
    "focal_loss": _same(
        "sigmoid_focal_loss",
        "SigmoidFocalLossFunction",
        "softmax_focal_loss",
        "SoftmaxFocalLossFunction",
    ),
    "fused_bias_leakyrelu": _same("fused_bias_leakyrelu", "FusedBiasLeakyReLUFunction"),
    "iou3d": _same(*iou3d.__all__),
    "masked_conv": _same("masked_conv2d", "MaskedConv2dFunction"),
    "modulated_deform_conv": {
        "modulated_deform_conv2d": _modulated_deform_conv2d,
        "ModulatedDeformConv2dFunction": function_form(_modulated_deform_conv2d),
    },
    "multi_scale_deform_attn": {
        **_same("MultiScaleDeformableAttnFunction"),
        "multi_scale_deformable_attn_pytorch": attend_in_order,
    },
    "nms": {
        **_same("nms", "soft_nms", "nms_match", "nms_rotated", "nms_quadri", "batched_nms"),
        "NMSop": NMSop,
        "SoftNMSop": SoftNMSop,
    },
    "psa_mask": _same("psa_mask", "PSAMaskFunction"),
    "roi_align": _same("roi_align", "RoIAlignFunction"),
    "roi_align_rotated": _same("roi_align_rotated", "RoIAlignRotatedFunction"),
    "roi_pool": _same("roi_pool", "RoIPoolFunction"),
    **{name: _all_but_layers(name) for name in _WHOLE},
    "tin_shift": _same("tin_shift", "TINShiftFunction"),
    "upfirdn2d": _same("upfirdn2d", "filter2d", "upsample2d", "downsample2d"),
}
# Where the mathematics is in a class itself, the class borrows these from cvops' of the same name.
BORROWED: dict[str, dict[str, tuple[str, ...]]] = {
    "sparse_conv": {"SparseConvolution": ("forward", "reset_parameters")},
    "sparse_modules": {
        "SparseModule": ("_takes_sparse_tensors",),
        "SparseSequential": ("forward", "fused"),
    },
    "sparse_pool": {"SparseMaxPool": ("forward",)},
    "sync_bn": {"SyncBatchNorm": ("forward",)},
    "sparse_structure": {"SparseConvTensor": ("dense",)},
}
_MODULES = {f"mmcv.ops.{name}": names for name, names in REBINDINGS.items()}


def _patch(module: ModuleType) -> None:
    if module.__name__ == "mmcv":
        importlib.import_module("mmcv._ext")
        return _repair_transformer_bricks()
    for name in vars(module).keys() & {"DeformConv2dPack", "ModulatedDeformConv2dPack"}:
        read_old_keys_for(vars(module)[name])
    stem = module.__name__.removeprefix("mmcv.ops.")
    for kind, attributes in BORROWED.get(stem, {}).items():
        lender = getattr(importlib.import_module(f"cvops.ops.{stem}"), kind)
        for name in attributes:
            setattr(vars(module)[kind], name, getattr(lender, name))
    if stem == "multi_scale_deform_attn":
        _fuse_attention(module.MultiScaleDeformableAttention)
    known = _MODULES.get(module.__name__, {})
    replacements = {name: ours for name, ours in known.items() if name in vars(module)}
    _originals[module.__name__] = {name: vars(module)[name] for name in replacements}
    rebind(module, replacements)


def _fuse_attention(kind: Any) -> None:
    """mmcv's own synchronises to check the levels. It still gets the calls that ours refuses."""
    ours = cvops.MultiScaleDeformableAttention.forward
    replace_forward(kind, " ".join(inspect.signature(ours).parameters), ours)


def _repair_transformer_bricks() -> None:
    """That module tries once to import the attention layer, which also registers it."""
    bricks, name = sys.modules.get("mmcv.cnn.bricks.transformer"), "MultiScaleDeformableAttention"
    if bricks and name not in vars(bricks):
        vars(bricks)[name] = getattr(importlib.import_module("mmcv.ops"), name)
