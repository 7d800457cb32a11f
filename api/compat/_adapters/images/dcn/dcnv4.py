"""`DCNv4.ext`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.attention.dcnv3 import dcnv3
from cvops.ops.attention.dcnv4 import dcnv4
from cvops.ops.attention.multi_scale_deform_attn import ms_deform_attn
from cvops.registry.gradients import pull_back

__all__ = [
    "dcnv4_backward",
    "dcnv4_forward",
    "flash_deform_attn_backward",
    "flash_deform_attn_forward",
]


def _unpack(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Splits each head's values, which are its points' (x, y) and then their weights' logits."""
    points = packed.shape[-1] // 3
    wide = torch.promote_types(packed.dtype, torch.float32)
    return packed[..., : 2 * points], packed[..., 2 * points :].softmax(-1, wide)


def _with_softmax(
    x: Tensor,
    packed: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offset_scale: float,
    remove_center: bool,
) -> Tensor:
    height, width = kernel_size
    length = 3 * (height * width - remove_center)
    offset, mask = _unpack(packed[..., : groups * length].unflatten(-1, (groups, length)))
    options = kernel_size, stride, padding, dilation, groups, offset_scale, remove_center
    return dcnv3(x, offset.flatten(-2), mask.flatten(-2), *options)


def dcnv4_forward(
    input: Tensor,
    offset_mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int,
    remove_center: int,
    d_stride: int,
    block_thread: int,
    softmax: bool,
) -> Tensor:
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    return (_with_softmax if softmax else dcnv4)(input, offset_mask, *options)


def dcnv4_backward(
    input: Tensor,
    offset_mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    im2col_step: int,
    grad_output: Tensor,
    remove_center: int,
    d_stride: int,
    block_thread: int,
    softmax: bool,
) -> list[Tensor]:
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    args = input, offset_mask, *options
    if softmax:
        return list(pull_back(_with_softmax, args, [0, 1], [grad_output]).values())
    return gradients("dcnv4", grad_output, *args)


def flash_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    packed: Tensor,
    step: int,
    points: int = 8,
    *_tuning: int,
) -> Tensor:
    locations, weights = _unpack(packed)
    by_level = locations.unflatten(-1, (-1, points, 2)), weights.unflatten(-1, (-1, points))
    return ms_deform_attn(value, shapes, starts, *by_level)


def flash_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    packed: Tensor,
    grad_output: Tensor,
    step: int,
    points: int = 8,
    *_tuning: int,
) -> list[Tensor]:
    inputs = value, shapes, starts, packed, step, points
    return list(pull_back(flash_deform_attn_forward, inputs, [0, 3], [grad_output]).values())
