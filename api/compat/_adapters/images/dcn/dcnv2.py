"""`_ext`, of CharlesShang's DCNv2 and its copies."""

from __future__ import annotations

from torch import Tensor

from cvops.compat._adapters._shared.deform_conv import modulated, modulated_gradients
from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.roi.deform_psroi_pool import deform_psroi_pool

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]


def dcn_v2_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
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
    deformable_group: int,
) -> Tensor:
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    return modulated(input, offset, mask, weight, bias, geometry, 1, deformable_group)


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    deformable_group: int,
) -> list[Tensor]:
    geometry = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    tensors = input, offset, mask, weight, bias
    return modulated_gradients(grad_output, *tensors, geometry, 1, deformable_group)


def dcn_v2_psroi_pooling_forward(
    input: Tensor,
    bbox: Tensor,
    trans: Tensor,
    no_trans: int,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    """The second result, the sample counts, is empty, since only the backward pass is given it."""
    sizes = pooled_size, output_dim, group_size, part_size, sample_per_part
    args = input, bbox, None if no_trans else trans, spatial_scale, *sizes, trans_std
    pooled = deform_psroi_pool(*args)
    return pooled, pooled.new_empty(0)


def dcn_v2_psroi_pooling_backward(
    out_grad: Tensor,
    input: Tensor,
    bbox: Tensor,
    trans: Tensor,
    top_count: Tensor,
    no_trans: int,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> tuple[Tensor, Tensor]:
    sizes = pooled_size, output_dim, group_size, part_size, sample_per_part
    args = input, bbox, None if no_trans else trans, spatial_scale, *sizes, trans_std
    of_input, of_trans = gradients("deform_psroi_pool", out_grad, *args)
    return of_input, trans.new_zeros(trans.shape) if no_trans else of_trans
