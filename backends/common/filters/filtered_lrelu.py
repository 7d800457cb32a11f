"""The launcher of `filtered_lrelu`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, as_portable, launch, register, working_dtype
from cvops.backends.python.filters import filtered_lrelu as plain
from cvops.backends.python.filters.upfirdn2d import forward as upfirdn2d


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


def _uses_python_backend(input: Tensor) -> bool:
    """CUDA has no float64 kernel, because the accumulators would not fit in registers."""
    return input.is_cuda and input.dtype is torch.float64


def _run(
    call: _Call, shape: Sequence[int], grad: Tensor | None, bias_grad: Tensor | None
) -> Tensor:
    """Runs the forward pass, or the backward pass if `grad` is given."""
    maps, dtype = as_portable(call.input), working_dtype(call.input)
    parameters = (
        x if x is None else as_dense(x, dtype)
        for x in (call.filter_up, call.filter_down, call.bias)
    )
    result = new_output(maps, shape)
    operands = maps, *parameters, grad if grad is None else as_portable(grad), result
    launch(
        "filtered_lrelu",
        *operands,
        *([bias_grad] if maps.is_cuda else []),
        padding=call.padding,
        gain=call.gain,
        slope=call.slope,
        clamp=call.clamp,
        flip=call.flip,
    )
    if maps.is_cpu and bias_grad is not None:
        bias_grad.copy_(result.sum((0, 2, 3)))
    return result


def _forward(*args: Any) -> Tensor:
    call = _Call(*args)
    if _uses_python_backend(input := call.input):
        return plain.forward(*call)
    up, (left, right, top, bottom) = len(call.filter_up) // 6, call.padding
    sides = (
        (n * up + margins - 6 * up - 9) // 2
        for n, margins in zip(input.shape[2:], (top + bottom, left + right))
    )
    return _run(call, (*input.shape[:2], *sides), None, None).to(input.dtype)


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
    call = _Call(*args)
    if _uses_python_backend(input := call.input):
        return _python_backward(grad, call, needs)
    bias_grad = input.new_empty(input.shape[1], dtype=working_dtype(input)) if needs[1] else None
    return [_run(call, input.shape, grad, bias_grad), bias_grad]


def _refuse(*, input: Tensor, padding: Sequence[int]) -> str | None:
    sides = (
        4 * n + max(a + b, 0) for n, a, b in zip(input.shape[2:], padding[2::-2], padding[3::-2])
    )
    return (
        "it takes maps of fewer than 2^28 pixels, with their padding"
        if math.prod(sides) >= 2**32
        else None
    )


register("filtered_lrelu", _forward, _backward, _refuse)
