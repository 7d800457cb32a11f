"""The bilinear im2col of deformable convolution, and its backward pass, col2im.

A position is one pixel of the result, counted through the batch, and a launch has `count` of them
from `first` on. A tile has a row for each position and deformable group. The input is
channels-last, and the im2col matrix has the axes (position, group, tap, channel of the group).
`LAYER` is a `_Layer` of deform_conv.py.
"""

from __future__ import annotations

import triton
import triton.language as tl

from cvops.backends.triton.core.bilinear import add_samples, add_slopes, scatter
from cvops.backends.triton.core.language import kernel


@triton.jit
def _rows(first: tl.tensor, count: tl.tensor, sides: tl.tuple, LAYER: tl.constexpr) -> tl.tuple:
    """Returns where the rows are in the input, the im2col matrix, the mask and the result."""
    height, width, positions, output_width = sides
    row = tl.program_id(0) * LAYER.tile_rows + tl.arange(0, LAYER.tile_rows)[:, None]
    index, group = row // LAYER.deform_groups, row % LAYER.deform_groups
    image, position = (first + index) // positions, (first + index) % positions
    first_pixel = image * height * width * LAYER.channels
    first_plane = (image * LAYER.deform_groups + group) * LAYER.taps
    y, x = (position // output_width).to(tl.int32), (position % output_width).to(tl.int32)
    place = index < count, first_plane, position, y, x
    return first_pixel, index * LAYER.taps * LAYER.channels, group * LAYER.shared_channels, place


@triton.jit
def _split(
    shift: tl.tensor,
    pixel: tl.tensor,
    tap: tl.tensor,
    side: tl.tensor,
    AXIS: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tuple:
    """Returns the pixel before a sample along one axis, the distance to it, and if it counts.

    The shift's fraction is taken before the tap's position is added, so that it loses no precision
    on a large map.
    """
    is_moderate = tl.abs(shift) < 2**29  # A larger shift is off any map, and so is NaN.
    shift = tl.where(is_moderate, shift, 0)
    whole = tl.floor(shift)
    low = pixel * LAYER.stride[AXIS] + tap * LAYER.dilation[AXIS] - LAYER.padding[AXIS]
    low += whole.to(tl.int32)
    inside = is_moderate & (low < side) & ((low >= 0) | ((low == -1) & (shift > whole)))
    return low, shift - whole, inside


@triton.jit
def _locate(
    offset: tl.tensor,
    mask: tl.tensor,
    tap: tl.tensor,
    place: tl.tuple,
    sides: tl.tuple,
    LAYER: tl.constexpr,
) -> tl.tuple:
    """Returns a tap's cell and mask, and the indices of its mask and of its first offset."""
    is_row, first_plane, position, y, x = place
    height, width, positions, _ = sides
    plane = (first_plane + tap) * positions
    shift_y = tl.load(offset + 2 * plane + position, is_row).to(tl.float32)
    shift_x = tl.load(offset + 2 * plane + position + positions, is_row).to(tl.float32)
    top, frac_y, inside_y = _split(shift_y, y, tap // LAYER.kernel_width, height, 0, LAYER)
    left, frac_x, inside_x = _split(shift_x, x, tap % LAYER.kernel_width, width, 1, LAYER)
    inside = is_row & inside_y & inside_x
    if mask is None:
        factor = inside.to(tl.float32)
    else:
        factor = tl.where(inside, tl.load(mask + plane + position, is_row).to(tl.float32), 0)
    cell = top, left, frac_y, frac_x, inside, height, width
    return cell, factor, plane + position, 2 * plane + position


@triton.jit
def _channels(
    first_channel: tl.tensor, start: tl.tensor, tap: tl.tensor, LAYER: tl.constexpr
) -> tl.tuple:
    """Returns some channels of a deformable group, which of them exist, and their columns."""
    index = start + tl.arange(0, LAYER.tile_channels)[None, :]
    channel = first_channel + index
    group, within = channel // LAYER.group_channels, channel % LAYER.group_channels
    column = (group * LAYER.taps + tap) * LAYER.group_channels + within
    return channel, index < LAYER.shared_channels, column


@kernel
def im2col(
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    first: tl.int64,
    count: tl.int32,
    height: tl.int32,
    width: tl.int64,
    positions: tl.int64,
    output_width: tl.int32,
    LAYER: tl.constexpr,
) -> None:
    sides = height, width, positions, output_width
    first_pixel, first_column, first_channel, place = _rows(first, count, sides, LAYER)
    for tap in range(LAYER.taps):
        cell, factor, _, _ = _locate(offset, mask, tap, place, sides, LAYER)
        for start in range(0, LAYER.shared_channels, LAYER.tile_channels):
            channel, is_channel, column = _channels(first_channel, start, tap, LAYER)
            zeros, maps = tl.zeros(channel.shape, tl.float32), input + first_pixel + channel
            samples = add_samples(zeros, maps, cell, factor, is_channel, LAYER.channels)
            tl.store(columns + first_column + column, samples, place[0] & is_channel)


@kernel
def col2im(
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    grad_columns: tl.tensor,
    grad_input: tl.tensor,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    first: tl.int64,
    count: tl.int32,
    height: tl.int32,
    width: tl.int64,
    positions: tl.int64,
    output_width: tl.int32,
    LAYER: tl.constexpr,
) -> None:
    sides = height, width, positions, output_width
    first_pixel, first_column, first_channel, place = _rows(first, count, sides, LAYER)
    is_row = place[0]
    for tap in range(LAYER.taps):
        cell, factor, mask_index, offset_index = _locate(offset, mask, tap, place, sides, LAYER)
        sums = (tl.zeros_like(factor),) * 3
        for start in range(0, LAYER.shared_channels, LAYER.tile_channels):
            channel, is_channel, column = _channels(first_channel, start, tap, LAYER)
            grad = tl.load(grad_columns + first_column + column, is_row & is_channel, 0)
            grad, maps = grad.to(tl.float32), first_pixel + channel
            if grad_offset is not None or grad_mask is not None:
                sums = add_slopes(sums, grad, input + maps, cell, is_channel, LAYER.channels)
            if grad_input is not None:
                scatter(grad * factor, grad_input + maps, cell, is_channel, LAYER.channels)
        if grad_mask is not None:
            tl.store(grad_mask + mask_index, sums[0], is_row)
        if grad_offset is not None:
            tl.store(grad_offset + offset_index, factor * sums[1], is_row)
            tl.store(grad_offset + offset_index + positions, factor * sums[2], is_row)
