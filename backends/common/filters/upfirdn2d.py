"""The launcher of `upfirdn2d`. The input's gradient is the same op, with up and down swapped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register, working_dtype
from cvops.backends.python.filters.upfirdn2d import summing_dtype
from cvops.registry.tensors import in_format, memory_format_of


def _resample(source: Tensor, filter: Tensor, like: Tensor, *sides: int, **options: Any) -> Tensor:
    """Runs the kernel, for a result of height and width `sides` in the memory format of `like`.

    The `padding` option gives only the left and top padding. The right and bottom padding follow
    from the size of the result.
    """
    layout = memory_format_of(like)
    result = new_output(source, (*source.shape[:2], *sides), layout)
    taps, is_channels_last = as_dense(filter, working_dtype(source)), layout == torch.channels_last
    source = in_format(source, layout)
    launch("upfirdn2d", source, taps, result, channels_last=is_channels_last, **options)
    return result


def _forward(
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip: bool,
    gain: float,
) -> Tensor:
    left, right, top, bottom = padding
    height = (input.shape[2] * up[1] + top + bottom - filter.shape[0]) // down[1] + 1
    width = (input.shape[3] * up[0] + left + right - filter.shape[-1]) // down[0] + 1
    return _resample(
        input,
        filter,
        input,
        height,
        width,
        up=up,
        down=down,
        padding=(left, top),
        flip=flip,
        gain=gain,
    )


def _backward(
    grad: Tensor,
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip: bool,
    gain: float,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    left, _, top, _ = padding
    before = filter.shape[-1] - 1 - left, filter.shape[0] - 1 - top
    adjoint = {"up": down, "down": up, "padding": before, "flip": not flip, "gain": gain}
    return [
        _resample(grad, filter, input, *input.shape[2:], **adjoint) if needs[0] else None,
        _filter_gradient(grad, input, filter, up, down, padding, flip, gain) if needs[1] else None,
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
