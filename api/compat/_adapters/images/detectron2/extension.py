"""`detectron2._C`, and the `torch.ops.detectron2` that importing it registers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.compat._adapters._shared.deform_conv import (
    deform_conv_backward_input,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from cvops.compat._adapters._shared.deform_conv import (
    deform_conv_backward_parameters as deform_conv_backward_filter,
)
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._mmcv_quirks import first_columns
from cvops.ops.boxes import _nms
from cvops.ops.boxes.box_iou_rotated import box_iou_rotated
from cvops.ops.roi.roi_align_rotated import roi_align_rotated

__all__ = [
    "deform_conv_backward_filter",
    "deform_conv_backward_input",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


def _in_radians(boxes: Tensor) -> Tensor:
    wide = boxes.detach().to(torch.promote_types(boxes.dtype, torch.float32))
    return torch.cat([wide[..., :-1], wide[..., -1:].deg2rad()], -1)


def _iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    first, second = (_in_radians(first_columns(boxes, 5)) for boxes in (boxes1, boxes2))
    return box_iou_rotated(first, second, clockwise=False).float()


def _suppress(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _nms.rotated(
        _in_radians(first_columns(boxes, 5)), scores, None, iou_threshold, -1, False
    )


def _align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> Tensor:
    return roi_align_rotated(x, _in_radians(rois), (height, width), scale, ratio)


def _align_backward(
    grad: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    batch_size: int,
    channels: int,
    height: int,
    width: int,
    sampling_ratio: int,
) -> Tensor:
    input = grad.new_empty(batch_size, channels, height, width)
    options = (pooled_height, pooled_width), spatial_scale, sampling_ratio, True, False
    return gradients("roi_align_rotated", grad, input, _in_radians(rois), *options)[0]


_BINS = "Tensor rois, float spatial_scale, int pooled_height, int pooled_width"
_OPERATORS: dict[str, tuple[Any, str]] = {
    "box_iou_rotated": (_iou, "Tensor boxes1, Tensor boxes2"),
    "nms_rotated": (_suppress, "Tensor dets, Tensor scores, float iou_threshold"),
    "roi_align_rotated_forward": (_align, f"Tensor input, {_BINS}, int sampling_ratio"),
    "roi_align_rotated_backward": (
        _align_backward,
        f"Tensor grad, {_BINS}, int batch_size, int channels, int height, int width, "
        "int sampling_ratio",
    ),
}


def register_operators() -> torch.library.Library:
    """Defines `torch.ops.detectron2`, or replaces the kernels of those that the extension has."""
    library = torch.library.Library("detectron2", "FRAGMENT")
    for name, (function, arguments) in _OPERATORS.items():
        if hasattr(torch.ops.detectron2, name):
            for device in "CPU", "CUDA":
                library.impl(name, function, device)
        else:
            library.define(f"{name}({arguments}) -> Tensor")
            library.impl(name, function, "CompositeImplicitAutograd")
    return library
