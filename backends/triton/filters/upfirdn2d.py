"""`upfirdn2d`. The input's gradient is the same op, with up and down swapped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import LazyKernels, ceil_div, dtype_refusal, launch
from cvops.registry.tensors import in_format, memory_format_of

kernels = LazyKernels("filters._kernels")
Pair = tuple[int, int]
_ROWS = 8


class _Filter(NamedTuple):
    """What a kernel is compiled for. Pairs are (x, y)."""

    size: Pair
    up: Pair
    down: Pair
    taps_met: Pair  # At most so many taps meet pixels, and the others meet inserted zeros.
    unrolled: int  # The kernel takes so many of those along y at a time.
    period: int  # Rows of the result that are this far apart use the same taps,
    advance: int  # on rows of the input that are this far apart.


@cache
def _filter_of(size: Pair, up: Pair, down: Pair) -> _Filter:
    met = ceil_div(size[0], up[0]), ceil_div(size[1], up[1])
    unrolled = max(count for count in range(1, 7) if met[1] % count == 0)
    common = math.gcd(up[1], down[1])
    return _Filter(size, up, down, met, unrolled, up[1] // common, down[1] // common)


def _resample(
    input: Tensor,
    taps: Tensor,
    output: Tensor,
    up: Pair,
    down: Pair,
    before: Pair,
    flip: bool,
    gain: float,
) -> Tensor:
    """Fills and returns `output`, whose size implies the padding after the map."""
    layout = memory_format_of(output)
    if taps.dim() == 1:
        shape = *input.shape[:3], output.shape[3]
        rows = torch.empty(shape, dtype=torch.float32, device=input.device, memory_format=layout)
        _resample(input, taps[None], rows, (up[0], 1), (down[0], 1), (before[0], 0), flip, 1)
        return _resample(
            rows, taps[:, None], output, (1, up[1]), (1, down[1]), (0, before[1]), flip, gain
        )
    images, channels, height, width = output.shape
    filter = _filter_of((taps.shape[1], taps.shape[0]), up, down)
    lines = min(ceil_div(height, filter.period * _ROWS) * filter.period, height)
    count, inner = (
        images * channels * lines * width,
        channels if layout is torch.channels_last else 1,
    )
    block = 512 if inner % 4 == 0 else 128  # A thread can then load four channels at once.
    tensors = in_format(input, layout), taps.contiguous(), output
    sizes = count // inner, lines, *input.shape[2:], height, width, *before
    options = int(not flip), float(gain), filter, inner, _ROWS, block
    launch(kernels.resample, (ceil_div(count, block),), *tensors, *sizes, *options)
    return output


def _like(input: Tensor, *sides: int) -> Tensor:
    shape, layout = (*input.shape[:2], *sides), memory_format_of(input)
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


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
    factors = (up[0], up[1]), (down[0], down[1])
    return _resample(input, filter, _like(input, height, width), *factors, (left, top), flip, gain)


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
    up, down, (left, _, top, _) = (up[0], up[1]), (down[0], down[1]), padding
    columns, rows = filter.shape[-1], filter.shape[0]
    grad_input = grad_filter = None
    if needs[0]:
        grad_input, before = _like(input, *input.shape[2:]), (columns - 1 - left, rows - 1 - top)
        _resample(grad, filter, grad_input, down, up, before, not flip, gain)
    if needs[1]:
        # A second step adds the shares, so that the order is fixed.
        block, count = 1024, grad.numel()
        shares = min(ceil_div(count, block), 256)
        sums = grad.new_empty(rows, columns, shares, dtype=torch.float32)
        tensors = input.contiguous(), grad.contiguous(), sums
        sizes = count, *input.shape[2:], *grad.shape[2:], left, top
        constants = _filter_of((columns, rows), up, down), block
        launch(kernels.filter_gradient, (rows * columns, shares), *tensors, *sizes, *constants)
        grad_filter = (sums if flip else sums.flip(0, 1)).sum(2) * gain
        if filter.dim() == 1:  # It stands for its outer product with itself.
            grad_filter = ((grad_filter + grad_filter.T) * filter).sum(1)
    return [grad_input, grad_filter]


def _double_backward(
    cotangents: Sequence[Tensor | None], grad: Tensor, _input: Tensor, *rest: Any
) -> list[Tensor | None] | None:
    """The backward pass is the op's transpose, so its derivative is the op itself."""
    *others, (_, _, filter_is_trained) = rest
    if cotangents[1] is not None or filter_is_trained:
        return None
    return [None if cotangents[0] is None else _forward(cotangents[0], *others), None, None]


def _refuse(*, input: Tensor, filter: Tensor) -> str | None:
    return "it takes up to 2^16 taps" if filter.numel() > 2**16 else dtype_refusal(input, filter)


backend.register("upfirdn2d", _forward, _backward, _refuse, _double_backward)
