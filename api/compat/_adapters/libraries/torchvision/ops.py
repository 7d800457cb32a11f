"""The functions that take torchvision's calls.

Each declines what cvops' op would refuse and torchvision may accept. A bad image index is raised
and not declined, since torchvision would read outside the batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.compat import Declined, torchvision
from cvops.compat._adapters._shared.roi_limits import (
    check_not_arrays,
    check_pooling,
    is_float_matrix,
)
from cvops.ops.core._arguments import Size
from cvops.registry.checks import FLOAT_DTYPES


class _WithGradientOf(torch.autograd.Function):
    """Returns `values`, and sends their gradient to `other`, which has the same shape."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, other: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def ps_roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    """Keeps torchvision's gradient, so that a program trains as it does without cvops.

    torchvision's forward pass leaves out the map's last row and column, but its backward pass is
    that of pooling the whole map.
    """
    check_pooling(input, boxes, output_size, spatial_scale)
    arguments = torchvision.as_rois(boxes), output_size, spatial_scale
    if not (input.requires_grad and torch.is_grad_enabled()):
        return cvops.ps_roi_pool(input, *arguments, skip_last=True)
    values = cvops.ps_roi_pool(input.detach(), *arguments, skip_last=True)
    return _WithGradientOf.apply(values, cvops.ps_roi_pool(input, *arguments))


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    arguments = input, boxes, output_size, spatial_scale, sampling_ratio
    check_pooling(*arguments)
    return torchvision.roi_align(*arguments, aligned)


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    check_pooling(input, boxes, output_size, spatial_scale)
    return torchvision.roi_pool(input, boxes, output_size, spatial_scale)


def ps_roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> Tensor:
    arguments = input, boxes, output_size, spatial_scale, sampling_ratio
    check_pooling(*arguments)
    return torchvision.ps_roi_align(*arguments)


def _check_candidates(boxes: Tensor, scores: Any, iou_threshold: float) -> None:
    if not (
        is_float_matrix(boxes, 4)
        and isinstance(scores, Tensor)
        and scores.shape == boxes.shape[:1]
        and scores.dtype in FLOAT_DTYPES
    ):
        raise Declined("its boxes and scores are not floating-point rows of one length")
    if math.isnan(iou_threshold):
        raise Declined("its threshold is NaN")


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    _check_candidates(boxes, scores, iou_threshold)
    return torchvision.nms(boxes, scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    _check_candidates(boxes, scores, iou_threshold)
    if not isinstance(idxs, Tensor) or idxs.shape != scores.shape:
        raise Declined("it does not have one class for each box")
    return torchvision.batched_nms(boxes, scores, idxs, iou_threshold)


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = (1, 1),
    padding: Size = (0, 0),
    dilation: Size = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    if input.dim() != 4 or input.dtype not in FLOAT_DTYPES:
        raise Declined("its input is not a batch of floating-point maps")
    check_not_arrays(stride, padding, dilation)
    if bias is not None and (bias.dtype != weight.dtype or bias.shape != weight.shape[:1]):
        raise Declined("its bias has another dtype or shape than the filters call for")
    return torchvision.deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask)
