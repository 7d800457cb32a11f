"""`DCNv3`, of InternImage."""

from __future__ import annotations

from torch import Tensor

from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.attention.dcnv3 import dcnv3

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def dcnv3_forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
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
    remove_center: int = 0,
) -> Tensor:
    """Callers of versions before 1.1 pass no `remove_center`."""
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    return dcnv3(input, offset, mask, *options)


def dcnv3_backward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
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
    grad_output: Tensor,
    im2col_step: int,
    remove_center: int = 0,
) -> list[Tensor]:
    window = (kernel_h, kernel_w), (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    options = *window, group, float(offset_scale), bool(remove_center)
    return gradients("dcnv3", grad_output, input, offset, mask, *options)
