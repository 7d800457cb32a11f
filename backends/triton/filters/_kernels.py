"""Upsampling, filtering and downsampling, and the filter's gradient.

Maps have the axes (plane, y, x, channel). A contiguous tensor has a plane for each image and
channel, and one channel. A channels-last one has a plane for each image. `FILTER` is a `_Filter` of
upfirdn2d.py, whose pairs are (x, y).
"""

from __future__ import annotations

import triton
import triton.language as tl

from cvops.backends.triton.core.language import kernel


@triton.jit
def _first_tap(
    output: tl.tensor, padding: tl.tensor, AXIS: tl.constexpr, FILTER: tl.constexpr
) -> tl.tuple:
    """Returns the first tap that meets a pixel and not an inserted zero, and that pixel."""
    UP: tl.constexpr = FILTER.up[AXIS]
    start = output.to(tl.int32) * FILTER.down[AXIS] - padding
    tap = (UP - start % UP) % UP  # The remainder has the sign of `start`.
    return tap, (start + tap) // UP


@kernel
def resample(
    input: tl.tensor,
    taps: tl.tensor,
    output: tl.tensor,
    count: tl.int64,
    lines: tl.int32,
    height: tl.int32,
    width: tl.int32,
    output_height: tl.int32,
    output_width: tl.int32,
    left: tl.int32,
    top: tl.int32,
    is_reversed: tl.int32,
    gain: tl.float32,
    FILTER: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A lane computes `ROWS` results of one column and channel, which use the same taps.

    Those results read many of the same pixels. The loops over rows are unrolled, so the compiler
    loads such a pixel only once. A channel has `count` lanes, and each column `lines` of them.
    """
    UNROLLED: tl.constexpr = FILTER.unrolled
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channel, pixel = lane % CHANNELS, lane // CHANNELS
    is_lane, x, line = pixel < count, pixel % output_width, pixel // output_width
    plane, line = line // lines, (line % lines).to(tl.int32)
    y = line // FILTER.period * (FILTER.period * ROWS) + line % FILTER.period
    first_tap_x, first_x = _first_tap(x, left, 0, FILTER)
    first_tap_y, first_y = _first_tap(y, top, 1, FILTER)
    input += ((plane * height + first_y) * width + first_x) * CHANNELS + channel
    row_stride = width.to(tl.int64) * CHANNELS
    taps += is_reversed * (FILTER.size[0] * FILTER.size[1] - 1)

    sums = (tl.zeros((BLOCK,), tl.float32),) * ROWS
    for i in range(0, FILTER.taps_met[1], UNROLLED):
        for j in range(FILTER.taps_met[0]):
            tap_x = first_tap_x + j * FILTER.up[0]
            is_column = is_lane & (first_x + j >= 0) & (first_x + j < width)
            pixels = input + i * row_stride + j * CHANNELS
            for k in tl.static_range(UNROLLED):
                tap_y = first_tap_y + (i + k) * FILTER.up[1]
                is_tap = is_column
                if FILTER.size[0] % FILTER.up[0] or FILTER.size[1] % FILTER.up[1]:
                    is_tap &= (tap_x < FILTER.size[0]) & (tap_y < FILTER.size[1])
                index = (tap_y * FILTER.size[0] + tap_x) * (1 - 2 * is_reversed)
                weight = tl.load(taps + index, is_tap, 0).to(tl.float32)
                added = ()
                for row in tl.static_range(ROWS):
                    source_y = first_y + i + (row * FILTER.advance + k)
                    exists = is_tap & (source_y >= 0) & (source_y < height)
                    value = tl.load(pixels + (row * FILTER.advance + k) * row_stride, exists, 0)
                    added += (sums[row] + weight * value.to(tl.float32),)  # type: ignore[assignment]
                sums = added

    for row in tl.static_range(ROWS):
        output_y = y + row * FILTER.period
        index = ((plane * output_height + output_y) * output_width + x) * CHANNELS + channel
        tl.store(output + index, sums[row] * gain, is_lane & (output_y < output_height))


@kernel
def filter_gradient(
    input: tl.tensor,
    grad: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.int64,
    height: tl.int32,
    width: tl.int32,
    output_height: tl.int32,
    output_width: tl.int32,
    left: tl.int32,
    top: tl.int32,
    FILTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums one tap's products over a share of the elements of a contiguous `grad`."""
    tap, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    total = tl.zeros((BLOCK,), tl.float32)
    first = share.to(tl.int64) * BLOCK
    while first < count:
        lane = first + tl.arange(0, BLOCK)
        x, line = lane % output_width, lane // output_width
        zeros_x, x = _first_tap(x, left - tap % FILTER.size[0], 0, FILTER)
        zeros_y, y = _first_tap(line % output_height, top - tap // FILTER.size[0], 1, FILTER)
        exists = (lane < count) & (zeros_x == 0) & (zeros_y == 0)
        exists &= (x >= 0) & (x < width) & (y >= 0) & (y < height)
        index = (line // output_height * height + y) * width + x
        value = tl.load(input + index, exists, 0).to(tl.float32)
        total += value * tl.load(grad + lane, exists, 0).to(tl.float32)
        first += shares * BLOCK
    tl.store(partial_sums + tap * shares + share, tl.sum(total))
