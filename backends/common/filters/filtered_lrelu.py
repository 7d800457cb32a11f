"""Registers the plans of `filtered_lrelu`, with the backward pass of float64 on CUDA."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.common.core.native import planned, register
from cvops.backends.python.filters import filtered_lrelu as plain
from cvops.backends.python.filters.upfirdn2d import forward as upfirdn2d

_gradients = planned("filtered_lrelu_gradients")


class _Call(NamedTuple):
    """The op's arguments."""

    input: Tensor
    filter_up: Tensor
    filter_down: Tensor
    bias: Tensor | None
    padding: Sequence[int]
    gain: float
    slope: float
    clamp: float
    flip: bool


def _is_unfused(input: Tensor) -> bool:
    """CUDA has no float64 kernel, because the accumulators would not fit in registers."""
    return input.is_cuda and input.dtype is torch.float64


def _python_backward(grad: Tensor, call: _Call, needs: list[bool]) -> list[Tensor | None]:
    """Computes the gradients with the Python backend's `upfirdn2d`.

    A launcher runs below autograd, so it has to spell out the adjoint of each step.
    """
    input, filter_up, filter_down, bias, padding, gain, slope, clamp, flip = call
    if input.numel() == 0:
        return [torch.zeros_like(input), input.new_zeros(input.shape[1]) if needs[1] else None]
    upsampled = plain.upsampled(input, filter_up, bias, padding, gain, flip)
    up, upsampling_padding, downsampling_padding = len(filter_up) // 6, [], []
    for axis, before in (3, padding[0]), (2, padding[2]):
        upsampling_padding += [len(filter_down) - 1, upsampled.shape[axis] - 2 * grad.shape[axis]]
        after = (input.shape[axis] - 1) * up + before + 1 - upsampled.shape[axis]
        downsampling_padding += [len(filter_up) - 1 - before, after]
    slopes = upfirdn2d(grad, filter_down, (2, 2), (1, 1), upsampling_padding, not flip, 1.0)
    slopes = torch.where(upsampled < 0, slopes * slope, slopes)
    slopes = slopes.masked_fill((upsampled > clamp) | (upsampled * slope < -clamp), 0)
    slopes = upfirdn2d(
        slopes, filter_up, (1, 1), (up, up), downsampling_padding, not flip, gain * up * up
    )
    return [slopes, slopes.sum((0, 2, 3)) if needs[1] else None]


def _backward(grad: Tensor, *rest: Any) -> list[Tensor | None]:
    *args, needs = rest
    if _is_unfused(grad):
        return _python_backward(grad, _Call(*args), needs)
    grad_input, grad_bias = _gradients(grad, *rest)
    return [grad_input, grad_input.sum((0, 2, 3)) if needs[1] and grad.is_cpu else grad_bias]


def _refuse(*, input: Tensor, padding: Sequence[int]) -> str | None:
    if _is_unfused(input) and (input.shape[3] >= 2**21 or input.shape[2] > 2**26):
        return "it takes float64 maps of up to 2^26 rows, and fewer than 2^21 columns"
    sides = (
        4 * n + max(a + b, 0) for n, a, b in zip(input.shape[2:], padding[2::-2], padding[3::-2])
    )
    return (
        "it takes maps of fewer than 2^28 pixels, with their padding"
        if math.prod(sides) >= 2**32
        else None
    )


register("filtered_lrelu", planned("filtered_lrelu"), _backward, _refuse)
