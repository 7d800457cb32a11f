"""`mmcv._ext`, for code that calls it directly, as BEVFormer and edited copies of mmcv do."""

from __future__ import annotations

import sys

import torch
from torch import Tensor

import cvops
from cvops.compat import _mmcv_quirks
from cvops.compat._adapters._shared.attention import ms_deform_attn_forward
from cvops.compat._adapters._shared.deform_conv import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from cvops.compat._adapters._shared.gradients import gradients, write_into
from cvops.compat._adapters.libraries.mmcv import (
    extension_boxes,
    extension_maps,
    extension_pointnet,
)
from cvops.compat._adapters.libraries.mmcv.extension_boxes import MODES
from cvops.compat._adapters.libraries.mmcv.extension_points import (
    dynamic_point_to_voxel_backward,
    dynamic_point_to_voxel_forward,
    dynamic_voxelize_forward,
    hard_voxelize_forward,
    iou3d_nms3d_forward,
)
from cvops.ops.boxes import _nms

__all__ = [
    "bbox_overlaps",
    "box_iou_rotated",
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
    "iou3d_nms3d_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "sigmoid_focal_loss_backward",
    "sigmoid_focal_loss_forward",
]


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int = 64,
) -> None:
    levels = value_spatial_shapes, value_level_start_index
    found = gradients(
        "ms_deform_attn", grad_output, value, *levels, sampling_locations, attention_weights
    )
    for out, gradient in zip((grad_value, grad_sampling_loc, grad_attn_weight), found, strict=True):
        out.add_(gradient)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _nms.upright(boxes, scores, None, iou_threshold, -1, offset, 0.0)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    ious.copy_(cvops.bbox_overlaps(bboxes1, bboxes2, MODES[mode], aligned, offset).view_as(ious))


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    ious.copy_(
        _mmcv_quirks.box_iou_rotated(boxes1, boxes2, MODES[mode_flag], aligned).view_as(ious)
    )


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    given = weight if weight.numel() else None
    write_into(output, cvops.sigmoid_focal_loss(input, target, gamma, alpha, given, "none"))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Writes each loss's derivative, which the caller multiplies by the incoming gradient."""
    args = input, target, gamma, alpha, weight if weight.numel() else None, "none"
    write_into(grad_input, gradients("sigmoid_focal_loss", torch.ones_like(input), *args)[0])


FUNCTIONS = {
    name: getattr(module, name)
    for module in (sys.modules[__name__], extension_boxes, extension_maps, extension_pointnet)
    for name in module.__all__
}
