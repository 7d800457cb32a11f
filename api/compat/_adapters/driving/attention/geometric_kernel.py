"""MapTR's `GeometricKernelAttention`, which is deformable attention at whole pixels."""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters._shared.gradients import gradients

__all__ = ["geometric_kernel_attn_cuda_backward", "geometric_kernel_attn_cuda_forward"]


def _centres(pixels: Tensor, shapes: Tensor, value: Tensor) -> Tensor:
    """Clamps pixels (x, y) into their levels, and returns their centres as normalised locations."""
    sides = shapes.flip(1)[:, None].to(torch.promote_types(value.dtype, torch.float32))
    return torch.minimum(pixels.to(sides.dtype).clamp(min=0), sides - 1).add_(0.5).div_(sides)


def geometric_kernel_attn_cuda_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, pixels: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    return cvops.ms_deform_attn(value, shapes, starts, _centres(pixels, shapes, value), weights)


def geometric_kernel_attn_cuda_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    pixels: Tensor,
    weights: Tensor,
    grad: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    inputs = value, shapes, starts, _centres(pixels, shapes, value), weights
    value_grad, _, weights_grad = gradients(
        "ms_deform_attn", grad, *inputs, needs=(True, False, True)
    )
    return [value_grad, weights_grad]
