"""The launcher of `bias_act`, for either native backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, as_aligned, as_geometry, working_dtype
from cvops.registry import Backend
from cvops.registry.tensors import memory_format_of

# In the order of Kind in common/activation.h.
_KINDS = ("linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish")
_STRAIGHT = _KINDS[:3]
# From this many elements in a row with one bias, a task has a single channel.
_LONG_RUN = 1024
# The bytes of such a task. A GPU streams fastest when a thread takes two loads and ends.
_CPU_SEGMENT, _GPU_SEGMENT = 2**14, 2**12
# A period has at least this many elements, and whole packs of the narrowest dtype.
_PERIOD, _PACK = 2048, 8
# Up to this, a few periods are counted in 32 bits.
_LONGEST_ROW = 2**24


def register(backend: Backend, launch: Launch) -> None:
    backend.register(
        "bias_act",
        partial(_forward, launch),
        partial(_backward, launch),
        _refuse,
        partial(_double_backward, launch),
    )


def _apply(
    launch: Launch, order: int, factor: Tensor | None, needs: Sequence[bool], *args: Any
) -> list[Tensor | None]:
    """factor times a derivative of the activation, and its sum for each channel, as needed."""
    input, bias, dim, act, alpha, gain, clamp = args
    layout = memory_format_of(input)
    output = new_output(input, input.shape, layout) if needs[0] else None
    if input.numel() == 0:
        return [output, torch.zeros_like(bias) if needs[1] else None]
    input, inner = as_aligned(input, layout), input.numel()
    if factor is not None:
        factor = as_aligned(factor, layout)
    if bias is not None:
        (bias,) = as_geometry(input, bias)
        inner = input.stride(dim) if len(bias) > 1 else inner
    options = [_KINDS.index(act), alpha, gain, math.inf if clamp is None else clamp]
    channels = 1 if bias is None else len(bias)
    schedule, shape = _schedule(input, channels, inner)
    terms = input.new_empty(shape, dtype=working_dtype(input)) if needs[1] else None
    launch("bias_act", input, bias, options, schedule, order, factor, output, terms)
    return [output, None if terms is None else terms.sum((0, 2))]


def _schedule(input: Tensor, channels: int, inner: int) -> tuple[list[int], tuple[int, int, int]]:
    """`Schedule` in common/activation.h, and the shape of the tasks' sums."""
    elements = input.numel()
    rows = elements // (channels * inner)
    if inner >= _LONG_RUN or channels * inner >= _LONGEST_ROW:
        segment = (_CPU_SEGMENT if input.is_cpu else _GPU_SEGMENT) // input.itemsize
        return [channels, inner, segment, 0], (rows, channels, math.ceil(inner / segment))
    rows_a_period = math.ceil(_PERIOD / (channels * inner))
    rows_a_period += -rows_a_period % (_PACK // math.gcd(channels * inner, _PACK))
    # More leave fewer sums to add up, and fewer tasks.
    repeats = min(max(elements >> 21, 4), 64)
    slabs = math.ceil(rows / (rows_a_period * repeats))
    period = rows_a_period * channels * inner
    return [channels, inner, period, repeats], (slabs * rows_a_period, channels, inner)


def _forward(launch: Launch, *args: Any) -> Any:
    return _apply(launch, 0, None, (True, False), *args)[0]


def _backward(launch: Launch, grad: Tensor, *args: Any) -> list[Tensor | None]:
    return _apply(launch, 1, grad, args[-1], *args[:-1])


def _double_backward(
    launch: Launch, cotangents: Sequence[Tensor | None], grad: Tensor, *args: Any
) -> list[Tensor | None]:
    (input, bias, dim, act), needs = args[:4], args[-1]
    step, of_bias = cotangents
    if of_bias is not None:
        of_bias = of_bias.to(input.dtype).view(-1, *(1,) * (input.dim() - 1 - dim % input.dim()))
        step = of_bias.expand_as(input) if step is None else step + of_bias
    if step is None:
        return [None] * 3
    of_grad = _apply(launch, 1, step, (True, False), *args[:-1])[0] if needs[0] else None
    if act in _STRAIGHT or not any(needs[1:]):
        return [of_grad, None, torch.zeros_like(bias) if needs[2] else None]
    return [of_grad, *_apply(launch, 2, step * grad, needs[1:], *args[:-1])]


def _refuse(input: Tensor, bias: Tensor | None, *_: Any) -> str | None:
    return (
        "it takes fewer than 2^18 biases" if bias is not None and bias.shape[0] >= 2**18 else None
    )
