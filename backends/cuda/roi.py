from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends import roi
from cvops.backends.cuda import backend, launch
from cvops.backends.native import working_dtype
from cvops.registry.tensors import memory_format_of

# Channels in 16 bytes of the narrowest dtype: rows padded to this can be read by wide loads.
_PACK = 8
# With fewer channels than this, moving them innermost gains nothing.
_FEW_CHANNELS = 32
# The bytes a channel that can be transposed in the time that this saves on a row of a box's bins.
_BYTES_A_ROW_OF_BINS = 128
# Fewer gradients than this are read sooner with a stride than they are transposed.
_FEW_GRADIENTS = 2**18
# Equal to kBinsAWord in roi_index.cuh.
_BINS_A_WORD = 512
# The index's sets of bits: enough that few tiles share one, within 64 MiB.
_MOST_SETS, _MOST_WORDS = 2**12, 2**23


def _pool(input: Tensor, boxes: roi.Boxes, output: Tensor) -> None:
    launch("roi_forward", _for_sampling(input, boxes), *boxes.for_kernels(input, launch), output)


def _gradients(
    grad: Tensor, input: Tensor, boxes: roi.Boxes, of_input: bool, of_offset: bool
) -> tuple[Tensor | None, Tensor | None]:
    geometry, channels = boxes.for_kernels(input, launch), grad.shape[1]
    grad = _for_gathering(grad)
    # Both come first, so that a transposed input is free again before the gradient is allocated.
    terms = winners = None
    if of_offset:
        terms = _slopes(_for_sampling(input, boxes), geometry, grad)
    if of_input and boxes.options.kind in (roi.Kind.MAXIMUM, roi.Kind.POOL):
        winners = grad.new_empty(*boxes.result_shape, _padded(channels), dtype=torch.int32)
        launch("roi_winners", _for_sampling(input, boxes), *geometry, winners)
    if not of_input:
        return None, terms
    grad_input = torch.empty_like(input, memory_format=memory_format_of(input))
    room = _room_for_index(grad, input.shape[0])
    launch("roi_gather", grad_input, *geometry, grad, winners, room)
    return grad_input, terms


def _room_for_index(grad: Tensor, images: int) -> Tensor:
    """See BinIndex in roi_index.cuh."""
    count, _, rows, columns = grad.shape
    bins = count * rows * columns
    words = max(math.ceil(bins / _BINS_A_WORD), 1)
    size = 4 * bins + 2 * images + 2 * min(_MOST_SETS * words, _MOST_WORDS)
    return grad.new_empty(size, dtype=torch.int32)


def _slopes(input: Tensor, geometry: tuple[object, ...], grad: Tensor) -> Tensor:
    count, channels, rows, columns = grad.shape
    shares = math.ceil(channels / (64 if input.stride(1) == 1 else 4))  # a thread block's
    terms = grad.new_empty(shares, count, rows, columns, 2, dtype=working_dtype(input))
    launch("roi_slopes", input, *geometry, grad, terms)
    return terms


def _for_gathering(grad: Tensor) -> Tensor:
    """Dense, and with channels last if there is enough of it to pay for the copy."""
    if grad.is_contiguous(memory_format=torch.channels_last):
        return grad
    grad, channels = grad.contiguous(), grad.shape[1]
    if channels < _FEW_CHANNELS // 2 or grad.numel() < _FEW_GRADIENTS:
        return grad
    return _channels_last(grad, channels)


def _for_sampling(input: Tensor, boxes: roi.Boxes) -> Tensor:
    """The input itself, or a channels-last copy if there are enough boxes to pay for one."""
    images, channels, height, width = input.shape
    _, channel_stride, row_stride, column_stride = input.stride()
    if height * row_stride + width * column_stride >= 2**32:  # kernels find a pixel in 32 bits
        return input.contiguous()
    count, rows, columns = boxes.result_shape
    gain = count * math.sqrt(rows * columns) * _BYTES_A_ROW_OF_BINS
    if (
        gain < images * height * width * input.element_size()
        or channel_stride == 1
        or (row_stride, column_stride) != (width, 1)
        or boxes.options.group_size > 1
        or channels < _FEW_CHANNELS * boxes.classes
        or (height + 1) * width * _padded(channels) >= 2**32
        or input.dtype == torch.float64
    ):
        return input
    return _channels_last(input, _padded(channels))


def _padded(channels: int) -> int:
    return -(-channels // _PACK) * _PACK


def _channels_last(maps: Tensor, pitch: int) -> Tensor:
    """(N, C, H, W) with dense pixels, laid out with channels last and `pitch` elements a pixel."""
    count, _, height, width = maps.shape
    rows = maps.new_empty(count, height * width, pitch)
    launch("transpose", maps.flatten(2), None, rows)
    return rows.as_strided(maps.shape, (height * width * pitch, 1, width * pitch, pitch))


roi.register(backend, _pool, _gradients)
