"""The launcher of `bias_act`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_aligned,
    as_geometry,
    launch,
    register,
    working_dtype,
)
from cvops.registry.tensors import memory_format_of

_PIECEWISE_LINEAR = "linear", "relu", "lrelu"
# If at least this many consecutive elements share a bias, each task stays within one channel.
_LONG_RUN = 1024
# The size of such a task, in bytes. A GPU streams fastest when a thread does two loads and ends.
_CPU_SEGMENT, _GPU_SEGMENT = 2**14, 2**12
# A period has at least _PERIOD elements, and is a multiple of _PACK: 16 bytes of a 16-bit dtype.
_PERIOD, _PACK = 2048, 8
# Below this many elements per row of channels, offsets across a few periods fit in 32 bits.
_LONGEST_ROW = 2**24


def _apply(
    factor: Tensor | None,
    needs: Sequence[bool],
    input: Tensor,
    bias: Any,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
) -> list[Tensor | None]:
    """Runs the kernel for either pass, and returns the result and its sum for each channel.

    The result is the activation if `factor` is None, and otherwise `factor` times the activation's
    derivative. `needs` says which of the two tensors to compute.
    """
    layout = memory_format_of(input)
    output = new_output(input, input.shape, layout) if needs[0] else None
    if input.numel() == 0:
        return [output, torch.zeros_like(bias) if needs[1] else None]
    input, inner = as_aligned(input, layout), input.numel()
    if factor is not None:
        factor = as_aligned(factor, layout)
    if bias is not None:
        (bias,) = as_geometry(input, bias)
        inner = input.stride(dim) if bias.shape[0] > 1 else inner
    schedule, shape = _schedule(input, 1 if bias is None else bias.shape[0], inner)
    partial_sums = input.new_empty(size=shape, dtype=working_dtype(input)) if needs[1] else None
    tensors = [input, bias, factor, output, partial_sums]
    # The kernel takes a limited number of axes, and treats its tensors as flat anyway.
    if input.dim() > 5:
        tensors = [x if x is None else x.view(-1) for x in tensors]
    limit = math.inf if clamp is None else clamp
    launch("bias_act", *tensors, act=act, alpha=alpha, gain=gain, clamp=limit, **schedule)
    return [output, None if partial_sums is None else partial_sums.sum((0, 2))]


def _schedule(input: Tensor, channels: int, inner: int) -> tuple[dict[str, int], tuple[int, ...]]:
    """Returns the options of `Schedule` in activation.h, and the shape of the partial sums."""
    elements = input.numel()
    rows = elements // (channels * inner)
    if inner >= _LONG_RUN or channels * inner >= _LONGEST_ROW:
        segment = (_CPU_SEGMENT if input.is_cpu else _GPU_SEGMENT) // input.itemsize
        schedule = {"channels": channels, "inner": inner, "span": segment, "repeats": 0}
        return schedule, (rows, channels, math.ceil(inner / segment))
    rows_per_period = math.ceil(_PERIOD / (channels * inner))
    rows_per_period += -rows_per_period % (_PACK // math.gcd(channels * inner, _PACK))
    # More repeats leave fewer partial sums to add up, but also fewer tasks to run in parallel.
    repeats = min(max(elements >> 21, 4), 64)
    period_groups = math.ceil(rows / (rows_per_period * repeats))
    period = rows_per_period * channels * inner
    schedule = {"channels": channels, "inner": inner, "span": period, "repeats": repeats}
    return schedule, (period_groups * rows_per_period, channels, inner)


def _forward(*args: Any) -> Any:
    return _apply(None, (True, False), *args)[0]


def _backward(grad: Tensor, *rest: Any) -> list[Tensor | None]:
    *args, needs = rest
    return _apply(grad, needs, *args)


def _double_backward(
    cotangents: Sequence[Tensor | None],
    grad: Tensor,
    input: Tensor,
    bias: Any,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
    needs: Sequence[bool],
) -> list[Tensor | None] | None:
    if act not in _PIECEWISE_LINEAR and any(needs[1:]):
        # The smooth activations have no native second derivative, because the models that take
        # second derivatives do not use them.
        return None
    cotangent, bias_cotangent = cotangents
    if bias_cotangent is not None:
        bias_cotangent = bias_cotangent.to(input.dtype).view(
            -1, *(1,) * (input.dim() - 1 - dim % input.dim())
        )
        cotangent = (
            bias_cotangent.expand_as(input) if cotangent is None else cotangent + bias_cotangent
        )
    if cotangent is None:
        return [None] * 3
    args = input, bias, dim, act, alpha, gain, clamp
    grad_of_grad = _apply(cotangent, (True, False), *args)[0] if needs[0] else None
    return [grad_of_grad, None, torch.zeros_like(bias) if needs[2] else None]


def _refuse(input: Tensor, bias: Tensor | None, *_: Any) -> str | None:
    return (
        "it takes fewer than 2^18 biases" if bias is not None and bias.shape[0] >= 2**18 else None
    )


register("bias_act", _forward, _backward, _refuse, _double_backward)
