"""`fused` and `upfirdn2d`, of rosinality's StyleGAN2, BasicSR and the many copies of both."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.compat import Declined
from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.filters.bias_act import bias_act
from cvops.ops.filters.upfirdn2d import upfirdn2d_v1

__all__ = ["fused_bias_act", "upfirdn2d"]

_LINEAR, _LEAKY_RELU = 1, 3


def fused_bias_act(
    x: Tensor, bias: Tensor, result: Tensor, act: int, order: int, alpha: float, scale: float
) -> Tensor:
    """At order 1, `x` is a gradient and `result` the forward output. Empty tensors mean None."""
    if act not in (_LINEAR, _LEAKY_RELU) or order not in (0, 1, 2):
        raise Declined(f"the activation is number {act} and the order {order}")
    slope, added = float(alpha) if act == _LEAKY_RELU else 1.0, bias if bias.numel() else None
    if order == 2:
        return torch.zeros_like(x)
    if order == 0 or act == _LINEAR:
        return bias_act(x, added, 1, "lrelu", slope, scale)
    grad = x if added is None else bias_act(x, added)
    return gradients("bias_act", grad, result, None, 1, "lrelu", slope, float(scale), None)[0]


def upfirdn2d(
    input: Tensor,
    kernel: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    pad_x0: int,
    pad_x1: int,
    pad_y0: int,
    pad_y1: int,
) -> Tensor:
    """The input and the result are (N, H, W, C)."""
    up, down, padding = (up_x, up_y), (down_x, down_y), (pad_x0, pad_x1, pad_y0, pad_y1)
    filtered = upfirdn2d_v1(input.permute(0, 3, 1, 2), kernel, up, down, padding)
    return filtered.permute(0, 2, 3, 1).contiguous()
