"""`mmcv._ext`, for code that calls it directly, as BEVFormer does."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.compat import _mmcv_quirks
from cvops.compat._extensions import _versions, deform_conv
from cvops.compat._extensions._gradients import gradients, write_into
from cvops.compat._extensions._mmcv_points import (
    dynamic_point_to_voxel_backward,
    dynamic_point_to_voxel_forward,
    dynamic_voxelize_forward,
    hard_voxelize_forward,
    iou3d_nms3d_forward,
)
from cvops.compat._extensions.attention import ms_deform_attn_forward
from cvops.compat._stand_in import is_stand_in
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

_MODES = "iou", "iof"


def _with_keywords(function: Callable[..., Any], last_arguments: str) -> Callable[..., Any]:
    names = last_arguments.split()

    def call(*args: Any, **keywords: Any) -> Any:
        given = names[len(names) - len(keywords) :]
        if set(given) != set(keywords):
            raise TypeError(
                f"{function.__name__}: got {sorted(keywords)}; expected the last of {names}"
            )
        return function(*args, *(keywords[name] for name in given))

    return call


_PLAIN = "kW kH dW dH padW padH dilationW dilationH group deformable_group"
_MODULATED = (
    "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w "
    "group deformable_group with_bias"
)
deform_conv_forward = _with_keywords(deform_conv.deform_conv_forward, f"{_PLAIN} im2col_step")
deform_conv_backward_input = _with_keywords(
    deform_conv.deform_conv_backward_input, f"{_PLAIN} im2col_step"
)
deform_conv_backward_parameters = _with_keywords(
    deform_conv.deform_conv_backward_parameters, f"{_PLAIN} scale im2col_step"
)
modulated_deform_conv_forward = _with_keywords(
    deform_conv.modulated_deform_conv_forward, _MODULATED
)
modulated_deform_conv_backward = _with_keywords(
    deform_conv.modulated_deform_conv_backward, _MODULATED
)


def ms_deform_attn_backward(*args: Any, im2col_step: int = 64) -> None:
    for out, gradient in zip(
        args[6:9], gradients("ms_deform_attn", args[5], *args[:5]), strict=True
    ):
        out.add_(gradient)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _nms.upright(boxes, scores, None, iou_threshold, -1, offset, 0.0)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, ious: Tensor, mode: int, aligned: bool, offset: int
) -> None:
    ious.copy_(cvops.bbox_overlaps(bboxes1, bboxes2, _MODES[mode], aligned, offset).view_as(ious))


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    ious.copy_(
        _mmcv_quirks.box_iou_rotated(boxes1, boxes2, _MODES[mode_flag], aligned).view_as(ious)
    )


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    given = weight if weight.numel() else None
    write_into(output, cvops.sigmoid_focal_loss(input, target, gamma, alpha, given, "none"))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Each loss's own slope, which the caller multiplies by its gradient."""
    args = input, target, gamma, alpha, weight if weight.numel() else None, "none"
    write_into(grad_input, gradients("sigmoid_focal_loss", torch.ones_like(input), *args)[0])


def complete(module: ModuleType) -> None:
    if is_stand_in(module):
        vars(module).update(
            get_compiler_version=_versions.compiler, get_compiling_cuda_version=_versions.cuda
        )
