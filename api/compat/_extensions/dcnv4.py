"""`DCNv4.ext`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.compat._extensions._gradients import gradients
from cvops.compat._extensions.dcnv3 import window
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
    """A head has all its (x, y), and then the logits of their weights."""
    points = packed.shape[-1] // 3
    wide = torch.promote_types(packed.dtype, torch.float32)
    return packed[..., : 2 * points], packed[..., 2 * points :].softmax(-1, wide)


def _with_softmax(x: Tensor, packed: Tensor, *options: Any) -> Tensor:
    (height, width), *_, groups, _scale, remove_center = options
    length = 3 * (height * width - remove_center)
    offset, mask = _unpack(packed[..., : groups * length].unflatten(-1, (groups, length)))
    return dcnv3(x, offset.flatten(-2), mask.flatten(-2), *options)


def dcnv4_forward(x: Tensor, packed: Tensor, *rest: Any) -> Tensor:
    *sizes, _step, remove_center, _stride, _threads, softmax = rest
    return (_with_softmax if softmax else dcnv4)(x, packed, *window(sizes, remove_center))


def dcnv4_backward(x: Tensor, packed: Tensor, *rest: Any) -> list[Tensor]:
    *sizes, _step, grad, remove_center, _stride, _threads, softmax = rest
    args = x, packed, *window(sizes, remove_center)
    if softmax:
        return list(pull_back(_with_softmax, args, [0, 1], [grad]).values())
    return gradients("dcnv4", grad, *args)


def flash_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    packed: Tensor,
    step: int,
    points: int = 8,
    *_: int,
) -> Tensor:
    locations, weights = _unpack(packed)
    by_level = locations.unflatten(-1, (-1, points, 2)), weights.unflatten(-1, (-1, points))
    return ms_deform_attn(value, shapes, starts, *by_level)


def flash_deform_attn_backward(*args: Any) -> list[Tensor]:
    inputs = *args[:4], *args[5:]
    return list(pull_back(flash_deform_attn_forward, inputs, [0, 3], [args[4]]).values())
