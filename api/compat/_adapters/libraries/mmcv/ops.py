"""What takes the place of each function and method of `mmcv.ops`.

mmcv's layer classes stay in place, since models find them by class and through registries. The
functions that those layers call are replaced with cvops'.
"""

from __future__ import annotations

import importlib
import inspect
from types import ModuleType
from typing import Any

from torch import nn

import cvops
from cvops.compat import _mmcv_quirks, _sparse_quirks
from cvops.compat._adapters._shared.attention import attend_in_order
from cvops.compat._adapters._shared.deform_conv import modulated_deform_conv2d
from cvops.compat._adapters.libraries.mmcv import adapter, layers
from cvops.compat._adapters.libraries.mmcv.known import KNOWN
from cvops.ops.boxes.nms import NMSop, SoftNMSop
from cvops.ops.boxes3d import iou3d
from cvops.ops.convolution._old_keys import claim_old_keys
from cvops.ops.core._arguments import function_form
from cvops.ops.filters.upfirdn2d import upfirdn2d_v1


def _from(owner: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def _same(*names: str) -> dict[str, Any]:
    return _from(cvops, *names)


def _all_but_layers(name: str) -> dict[str, Any]:
    module = importlib.import_module(f"cvops.{name}")
    offered = {each: getattr(module, each) for each in module.__all__}
    return {
        each: x
        for each, x in offered.items()
        if not (isinstance(x, type) and issubclass(x, nn.Module))
    }


def _with_class(name: str, class_name: str, owner: Any = cvops) -> dict[str, Any]:
    """Returns replacements for a function, and for the autograd Function behind it in mmcv."""
    return {name: getattr(owner, name), class_name: function_form(getattr(owner, name))}


# In these modules of mmcv.ops, every public name but the layers is replaced.
_WHOLE = (
    "active_rotated_filter",
    "bezier_align",
    "border_align",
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
)
# This maps each module of mmcv.ops that cvops covers to the replacements for its names.
REBINDINGS: dict[str, dict[str, Any]] = {
    "assign_score_withk": _with_class("assign_score_withk", "AssignScoreWithK", _mmcv_quirks),
    "ball_query": _with_class("ball_query", "BallQuery", _mmcv_quirks),
    "chamfer_distance": _with_class("chamfer_distance", "ChamferDistanceFunction"),
    "furthest_point_sample": {
        **_with_class("furthest_point_sample", "FurthestPointSampling", _mmcv_quirks),
        **_with_class("furthest_point_sample_with_dist", "FurthestPointSamplingWithDist"),
    },
    "gather_points": _with_class("gather_points", "GatherPoints"),
    "group_points": _with_class("grouping_operation", "GroupingOperation"),
    "knn": _with_class("knn", "KNN", _mmcv_quirks),
    "points_in_boxes": _same("points_in_boxes_all", "points_in_boxes_cpu", "points_in_boxes_part"),
    "roiaware_pool3d": _from(_mmcv_quirks, "RoIAwarePool3dFunction"),
    "roipoint_pool3d": _same("RoIPointPool3dFunction"),
    "scatter_points": _with_class("dynamic_scatter", "_DynamicScatter", _mmcv_quirks),
    "three_interpolate": _with_class("three_interpolate", "ThreeInterpolate"),
    "three_nn": _with_class("three_nn", "ThreeNN", _mmcv_quirks),
    "voxelize": _with_class("voxelization", "_Voxelization"),
    "bbox": _same("bbox_overlaps"),
    "bias_act": _same("bias_act"),
    **{x: _from(_mmcv_quirks, x) for x in ("box_iou_quadri", "box_iou_rotated", "contour_expand")},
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
        "modulated_deform_conv2d": modulated_deform_conv2d,
        "ModulatedDeformConv2dFunction": function_form(modulated_deform_conv2d),
    },
    "multi_scale_deform_attn": {
        **_same("MultiScaleDeformableAttnFunction"),
        "multi_scale_deformable_attn_pytorch": attend_in_order,
    },
    "nms": {
        **_same("nms", "soft_nms", "nms_match", "batched_nms"),
        **_from(_mmcv_quirks, "nms_rotated", "nms_quadri"),
        "NMSop": NMSop,
        "SoftNMSop": SoftNMSop,
    },
    "psa_mask": _same("psa_mask", "PSAMaskFunction"),
    "roi_align": _same("roi_align", "RoIAlignFunction"),
    "roi_align_rotated": _same("roi_align_rotated", "RoIAlignRotatedFunction"),
    "roi_pool": _same("roi_pool", "RoIPoolFunction"),
    **{name: _all_but_layers(name) for name in _WHOLE},
    "sparse_functional": {
        **_all_but_layers("sparse_functional"),
        **_from(_sparse_quirks, "indice_maxpool", "SparseMaxPoolFunction"),
    },
    "sparse_ops": {
        **_all_but_layers("sparse_ops"),
        **_from(_sparse_quirks, "get_deconv_output_size", "get_indice_pairs"),
    },
    "tin_shift": _same("tin_shift", "TINShiftFunction"),
    "upfirdn2d": _same("upfirdn2d", "filter2d", "upsample2d", "downsample2d"),
}
# Some of mmcv's classes do the computing in their own methods. This maps each such module and class
# to the replacements for its attributes.
BORROWED: dict[str, dict[str, dict[str, Any]]] = {
    "deform_conv": {"DeformConv2d": {"forward": layers.deform_conv}},
    "deform_roi_pool": {
        "DeformRoIPoolPack": {"forward": layers.deform_roi_pool_pack},
        "ModulatedDeformRoIPoolPack": {"forward": layers.deform_roi_pool_pack},
    },
    "masked_conv": {"MaskedConv2d": {"forward": layers.masked_conv}},
    "points_sampler": {"FFPSSampler": {"forward": layers.sample_by_features}},
    "roi_align": {"RoIAlign": {"forward": layers.roi_align}},
    "scatter_points": {"DynamicScatter": {"forward": layers.dynamic_scatter}},
    "sparse_conv": {
        "SparseConvolution": _from(
            _sparse_quirks.Convolution,
            *("forward", "reset_parameters", "_convolve", "_convolve_back", "_stored_pairs"),
            *("_forward_with", "_convolve_rows", "_matrices", "_is_pointwise", "_geometry"),
        )
    },
    "sparse_modules": {
        "SparseModule": _from(cvops.SparseModule, "_takes_sparse_tensors"),
        "SparseSequential": _from(cvops.SparseSequential, "forward", "fused"),
    },
    "sparse_pool": {"SparseMaxPool": _from(_sparse_quirks.MaxPool, "forward", "_pool")},
    "sparse_structure": {"SparseConvTensor": _from(cvops.SparseConvTensor, "dense")},
    "sync_bn": {
        "SyncBatchNorm": _from(cvops.SyncBatchNorm, "forward", "__getstate__", "__deepcopy__")
    },
}
_ATTENTION = "MultiScaleDeformableAttention"


def parts(stem: str) -> dict[str, list[str] | None]:
    """Returns each function or class to replace in a module, with the definitions that it rests on.

    Researchers edit their copy of mmcv. Each part is recognised by itself, so that an edited part
    stays, and still finds cvops beneath it. None stands for the whole file.
    """
    found: dict[str, list[str] | None] = {name: [name] for name in REBINDINGS.get(stem, {})}
    for kind, attributes in BORROWED.get(stem, {}).items():
        found[kind] = [f"{kind}.{name}" for name in attributes]
    if stem == "multi_scale_deform_attn":
        found[_ATTENTION] = [f"{_ATTENTION}.forward"]
    elif stem == "bias_act":
        found["bias_act"] = ["bias_act", "activation_funcs"]
    elif stem == "sparse_modules":
        found["SparseModule"] = ["SparseModule"]  # It only gains an attribute.
    elif stem == "nms":
        found["batched_nms"] = None  # It can call any function of its module by name.
    return found


def replace_ops(module: ModuleType) -> None:
    for name in vars(module).keys() & {"DeformConv2dPack", "ModulatedDeformConv2dPack"}:
        if vars(module)[name].__module__ == module.__name__:
            _read_old_keys(vars(module)[name])
    stem = module.__name__.removeprefix("mmcv.ops.")
    for name, definitions in parts(stem).items():
        if name in vars(module):
            with adapter.attempt(module.__name__):
                adapter.require_known(module, definitions, KNOWN)
                _replace(module, stem, name)


def _replace(module: ModuleType, stem: str, name: str) -> None:
    theirs = vars(module)[name]
    if name == _ATTENTION:
        adapter.divert(theirs, "forward", layers.attention, needs_native="ms_deform_attn")
    elif name in BORROWED.get(stem, {}):
        for attribute, ours in BORROWED[stem][name].items():
            adapter.replace(theirs, attribute, ours)
    elif name == "upfirdn2d" and "pad" in inspect.signature(theirs).parameters:
        adapter.replace(module, name, upfirdn2d_v1)  # mmcv 1 reads a pair of paddings differently.
    else:
        adapter.replace(module, name, REBINDINGS[stem][name])


def _read_old_keys(pack: Any) -> None:
    """Makes a Pack load its old state-dict keys, which torch's and mmengine's loaders hide."""
    original = pack._load_from_state_dict

    def _load_from_state_dict(
        self: nn.Module,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        claim_old_keys(state_dict, prefix, local_metadata, unexpected_keys, error_msgs)
        reports = missing_keys, unexpected_keys, error_msgs
        original(self, state_dict, prefix, local_metadata, strict, *reports)

    adapter.replace(pack, "_load_from_state_dict", _load_from_state_dict)
