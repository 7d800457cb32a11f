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
# Up to this many boxes, every tile of the gradient looks at all of them.
_FEW_BOXES = 256


def _pool(input: Tensor, boxes: roi.Boxes, output: Tensor) -> None:
    launch("roi_forward", _for_sampling(input, boxes), *_geometry(input, boxes), output)


def _gradients(
    grad: Tensor, input: Tensor, boxes: roi.Boxes, of_input: bool, of_offset: bool
) -> tuple[Tensor | None, Tensor | None]:
    geometry, channels = _geometry(input, boxes), grad.shape[1]
    by_bin = grad.permute(0, 2, 3, 1)
    if not by_bin.is_contiguous():
        by_bin = _channels_last(grad.contiguous(), channels)
    # Both come first, so that a transposed input is free again before the gradient is allocated.
    terms = winners = None
    if of_offset:
        terms = _slopes(_for_sampling(input, boxes), geometry, by_bin)
    if of_input and boxes.options.kind in (roi.Kind.MAXIMUM, roi.Kind.POOL):
        winners = grad.new_empty(*boxes.result_shape, _padded(channels), dtype=torch.int32)
        launch("roi_winners", _for_sampling(input, boxes), *geometry, winners)
    if not of_input:
        return None, terms
    grad_input = torch.empty_like(input, memory_format=memory_format_of(input))
    count, rows, columns = boxes.result_shape
    rects = grad.new_empty(count * (1 + rows + rows * columns), 4, dtype=torch.int32)
    ranges = rects.new_zeros(input.shape[0], 2) if count > _FEW_BOXES else None
    launch("roi_gather", grad_input, *geometry, by_bin, winners, rects, ranges)
    return grad_input, terms


def _geometry(input: Tensor, boxes: roi.Boxes) -> tuple[object, ...]:
    rois, offset, options = boxes.for_kernels(input)
    if boxes.options.kind == roi.Kind.ROTATED:
        offset = rois.new_empty(len(rois), 2)
        launch("roi_turns", rois, offset)
    return rois, offset, options


def _slopes(input: Tensor, geometry: tuple[object, ...], by_bin: Tensor) -> Tensor:
    *bins, channels = by_bin.shape
    shares = math.ceil(channels / (64 if input.stride(1) == 1 else 4))  # a thread block's
    terms = by_bin.new_empty(shares, *bins, 2, dtype=working_dtype(input))
    launch("roi_slopes", input, *geometry, by_bin, terms)
    return terms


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
    return _channels_last(input, _padded(channels)).permute(0, 3, 1, 2)


def _padded(channels: int) -> int:
    return -(-channels // _PACK) * _PACK


def _channels_last(maps: Tensor, pitch: int) -> Tensor:
    """(N, C, H, W) with dense pixels, as (N, H, W, C) with `pitch` elements a pixel."""
    count, channels, height, width = maps.shape
    result = maps.new_empty(count, height, width, pitch)
    launch("transpose", maps.flatten(2), None, result.flatten(1, 2))
    return result if pitch == channels else result[..., :channels]


roi.register(backend, _pool, _gradients)
