"""`_ext`, of CharlesShang's DCNv2 and its copies."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.compat._extensions._gradients import gradients
from cvops.compat._extensions.deform_conv import height_first, modulated, modulated_gradients
from cvops.ops.roi.deform_psroi_pool import deform_psroi_pool

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]


def dcn_v2_forward(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    offset, mask, *sizes, deform_groups = rest
    return modulated(x, offset, mask, weight, bias, *height_first(sizes), 1, deform_groups)


def dcn_v2_backward(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> list[Tensor]:
    offset, mask, grad, *sizes, deform_groups = rest
    options = *height_first(sizes), 1, deform_groups
    return modulated_gradients(grad, x, offset, mask, weight, bias, *options)


def _pooling(x: Tensor, rois: Tensor, offset: Tensor, no_trans: int, *rest: Any) -> tuple[Any, ...]:
    scale, channels, group_size, size, part_size, samples, trans_std = rest
    options = scale, size, channels, group_size, part_size, samples, trans_std
    return x, rois, None if no_trans else offset, *options


def dcn_v2_psroi_pooling_forward(*args: Any) -> tuple[Tensor, Tensor]:
    """The second result, the samples' count, is only handed back to the backward pass."""
    pooled = deform_psroi_pool(*_pooling(*args))
    return pooled, pooled.new_empty(0)


def dcn_v2_psroi_pooling_backward(grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    x, rois, offset, _count, no_trans, *options = rest
    found = gradients("deform_psroi_pool", grad, *_pooling(x, rois, offset, no_trans, *options))
    return found[0], offset.new_zeros(offset.shape) if no_trans else found[1]
