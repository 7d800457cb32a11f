"""Registers the plans of `upfirdn2d`, with the filter's gradient and the second derivative."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.native import planned, register
from cvops.backends.python.filters.upfirdn2d import summing_dtype
from cvops.registry.tensors import memory_format_of

_forward, _input_gradient = planned("upfirdn2d"), planned("upfirdn2d_gradients")


def _backward(*args: Any) -> list[Tensor | None]:
    *operands, (needs_input, needs_filter) = args
    return [
        _input_gradient(*operands) if needs_input else None,
        _filter_gradient(*operands) if needs_filter else None,
    ]


def _filter_gradient(
    grad: Tensor,
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip: bool,
    gain: float,
) -> Tensor:
    """Computes the filter's gradient with one pass per tap. Filters are seldom trained."""
    dtype = summing_dtype(input, filter_is_trained=True)
    maps, grad = input.to(dtype), grad.to(dtype)
    rows, columns = filter.shape[0], filter.shape[-1]
    in_y, in_x = (
        [
            _slices_for_tap(tap - before, up[i], down[i], maps.shape[axis], grad.shape[axis])
            for tap in range(taps)
        ]
        for axis, i, taps, before in ((2, 1, rows, padding[2]), (3, 0, columns, padding[0]))
    )
    # The sums are stacked one filter row at a time, because a separate tensor for every tap of a
    # long filter would take more memory than the maps.
    sums = [
        torch.stack([(maps[..., y, x] * grad[..., v, u]).sum() for x, u in in_x]) for y, v in in_y
    ]
    by_tap = torch.stack(sums) * gain
    by_tap = by_tap if flip else by_tap.flip(0, 1)
    return by_tap if filter.dim() == 2 else ((by_tap + by_tap.T) * filter.to(dtype)).sum(1)


def _slices_for_tap(
    start: int, up: int, down: int, pixels: int, outputs: int
) -> tuple[slice, slice]:
    """Returns slices of the pixels and outputs for which start + output * down == pixel * up."""
    step, pixel_step = up // math.gcd(up, down), down // math.gcd(up, down)
    lowest, end = max(-(start // down), 0), min(((pixels - 1) * up - start) // down + 1, outputs)
    first = next((i for i in range(lowest, lowest + step) if (start + i * down) % up == 0), end)
    if not (count := len(range(first, end, step))):
        return slice(0), slice(0)
    pixel = (start + first * down) // up
    return slice(pixel, pixel + count * pixel_step, pixel_step), slice(first, end, step)


def _double_backward(
    cotangents: Sequence[Tensor | None], grad: Tensor, *rest: Any
) -> list[Tensor | None] | None:
    _input, *others, (_, _, filter_is_trained) = rest
    input_cotangent, filter_cotangent = cotangents
    if filter_cotangent is not None or filter_is_trained:
        return None
    return [None if input_cotangent is None else _forward(input_cotangent, *others), None, None]


def _refuse(
    *, input: Tensor, filter: Tensor, up: Sequence[int], down: Sequence[int], padding: Sequence[int]
) -> str | None:
    """Gives the reason to refuse a call. The kernels index within a row in 32 bits."""
    left, right, _, _ = padding
    row = input.shape[3] * up[0] + abs(left) + abs(right) + down[0] - 1
    if memory_format_of(input) == torch.channels_last:
        row = row * input.shape[1]
    if row >= 2**24 or filter.numel() > 2**16:
        return "it takes fewer than 2^24 elements an upsampled row, and up to 2^16 taps"
    return None


register("upfirdn2d", _forward, _backward, _refuse, _double_backward)
