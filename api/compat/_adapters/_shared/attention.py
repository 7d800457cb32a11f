"""`MultiScaleDeformableAttention`, of Deformable DETR and Mask2Former, and `groundingdino._C`."""

from __future__ import annotations

from torch import Tensor

from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.attention._multi_scale import starts_in_order
from cvops.ops.attention.multi_scale_deform_attn import ms_deform_attn

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]

ms_deform_attn_forward = ms_deform_attn


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    inputs = value, spatial_shapes, level_start_index, sampling_loc, attn_weight
    return gradients("ms_deform_attn", grad_output, *inputs)


def attend_in_order(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Replaces the plain PyTorch attention, which projects use off CUDA, with its arguments."""
    shapes = value_spatial_shapes.to(value.device).long()
    starts = starts_in_order(shapes)
    return ms_deform_attn(value, shapes, starts, sampling_locations, attention_weights)
