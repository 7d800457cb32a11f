"""RoI align, upright and rotated. A program takes some bins of one box, and some channels.

Positions are rounded in the same steps as in the Python backend, so both choose the same samples.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from cvops.backends.triton.core.bilinear import add_samples, corner, scatter
from cvops.backends.triton.core.language import kernel

# A box that reaches further than this, in pixels of the map, is ignored.
_MAX_COORDINATE = tl.constexpr(2.0**22)
# Where a long bin is trimmed to the map, this many extra samples at each end allow for rounding.
_MARGIN = tl.constexpr(6)


@triton.jit
def _lay_samples(
    start: tl.tensor,
    extent: tl.tensor,
    bin: tl.tensor,
    bins: tl.tensor,
    ratio: tl.tensor,
    on_map: tl.tuple,
) -> Any:
    """Places the samples of each bin along one axis, on which the map covers the range `on_map`.

    Returns (origin, step, first, count), and the samples of a whole bin. A long bin's `count`
    leaves out those far from the map, which are zero.
    """
    bin_size = tl.div_rn(extent, bins.to(tl.float32))
    origin = start + bin.to(tl.float32) * bin_size
    samples = tl.where(ratio > 0, ratio.to(tl.float32), tl.maximum(tl.ceil(bin_size), 0))
    step = tl.div_rn(bin_size, tl.maximum(samples, 1))
    is_trimmed = (ratio <= 0) & (samples > 1)
    first = tl.where(is_trimmed, tl.floor((on_map[0] - origin) / step) - _MARGIN, 0)
    end = tl.where(is_trimmed, tl.floor((on_map[1] - origin) / step) + _MARGIN, samples)
    first = tl.maximum(first, 0)
    count = tl.maximum(tl.minimum(end, samples) - first, 0).to(tl.int32)
    return (origin, step, first, count), tl.maximum(samples, 1)


@triton.jit
def _locate(
    i: tl.tensor,
    j: tl.tensor,
    down: tl.tuple,
    across: tl.tuple,
    frame: tl.tuple,
    sides: tl.tuple,
    ROTATED: tl.constexpr,
) -> Any:
    """Returns sample (i, j) of each bin as a cell of bilinear.py, and whether the bin has it."""
    origin_y, step_y, first_y, count_y = down
    origin_x, step_x, first_x, count_x = across
    y, x = origin_y + (first_y + i + 0.5) * step_y, origin_x + (first_x + j + 0.5) * step_x
    if ROTATED:
        centre_x, centre_y, cos, sin = frame
        x, y = centre_x + (x * cos + y * sin), centre_y + (y * cos - x * sin)
    height, width = sides
    exists = (i < count_y) & (j < count_x)
    inside = exists & (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    y, x = tl.minimum(tl.maximum(y, 0), height - 1.0), tl.minimum(tl.maximum(x, 0), width - 1.0)
    top, left = y.to(tl.int32), x.to(tl.int32)
    return (top, left, y - top, x - left, inside, height, width), exists


@kernel
def align(
    pooled: tl.tensor,
    maps: tl.tensor,
    grad_maps: tl.tensor,
    rois: tl.tensor,
    turns: tl.tensor,
    levels: tl.tensor,
    level: tl.int32,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    scale: tl.float32,
    ratio: tl.int32,
    aligned: tl.int32,
    CHANNELS: tl.constexpr,
    IS_CHANNELS_LAST: tl.constexpr,
    IS_MAX: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Pools `maps` into `pooled`. With `grad_maps`, it adds the gradient `pooled` to that instead.

    A result is contiguous, and a gradient has the layout of the maps. Only a maximum's gradient
    reads `maps`. Rotated boxes have their cosine and sine in `turns`.
    With `levels`, it takes only the boxes of `level`. Those of level -1 pool to zeros on level 0.
    """
    tiles = tl.cdiv(rows * columns, BLOCK_BINS)
    box = (tl.program_id(0) // tiles).to(tl.int64)
    bin = tl.program_id(0) % tiles * BLOCK_BINS + tl.arange(0, BLOCK_BINS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_bin, is_channel = bin < rows * columns, channel < CHANNELS

    ROTATED: tl.constexpr = turns is not None
    roi = rois + box * (6 if ROTATED else 5)
    image, shift = tl.load(roi), 0.5 * aligned
    has_image = (image > -1) & (image < images)
    is_valid = has_image & (height > 0) & (width > 0)
    if levels is not None:
        if tl.maximum(tl.load(levels + box), 0) != level:
            return
        is_valid &= tl.load(levels + box) >= 0
    x, y = tl.load(roi + 1) * scale - shift, tl.load(roi + 2) * scale - shift
    third, fourth = tl.load(roi + 3) * scale, tl.load(roi + 4) * scale
    if not ROTATED:
        third, fourth = third - shift, fourth - shift
    is_valid &= (tl.abs(x) <= _MAX_COORDINATE) & (tl.abs(third) <= _MAX_COORDINATE)
    is_valid &= (tl.abs(y) <= _MAX_COORDINATE) & (tl.abs(fourth) <= _MAX_COORDINATE)
    least = tl.where(aligned != 0, float("-inf"), 1.0)
    if ROTATED:
        cos = tl.load(turns + 2 * box).to(tl.float32)
        sin = tl.load(turns + 2 * box + 1).to(tl.float32)
        is_valid &= cos == cos
        extent_x, extent_y = tl.maximum(third, least), tl.maximum(fourth, least)
        frame, start_x, start_y = (x, y, cos, sin), -0.5 * extent_x, -0.5 * extent_y
        # In the box's own frame, the whole map lies within `reach` of the map's centre.
        to_x, to_y = (width - 1) * 0.5 - x, (height - 1) * 0.5 - y
        middle_x, middle_y = to_x * cos - to_y * sin, to_x * sin + to_y * cos
        reach = (height + width + 2) * 0.5
        map_x, map_y = (middle_x - reach, middle_x + reach), (middle_y - reach, middle_y + reach)
    else:
        extent_x, extent_y = tl.maximum(third - x, least), tl.maximum(fourth - y, least)
        frame, start_x, start_y = (x, y, 1.0, 0.0), x, y
        map_x, map_y = (-1, width + 1), (-1, height + 1)
    down, samples_y = _lay_samples(start_y, extent_y, bin // columns, rows, ratio, map_y)
    across, samples_x = _lay_samples(start_x, extent_x, bin % columns, columns, ratio, map_x)
    is_live = is_bin & (down[3] > 0) & (across[3] > 0)
    down = down[0], down[1], down[2], tl.where(is_live, down[3], 0)
    steps_y = tl.where(is_valid, tl.max(down[3]), 0)
    steps_x = tl.max(tl.where(is_live, across[3], 0))
    samples = tl.where(is_valid, samples_y * samples_x, 1.0)

    STRIDE: tl.constexpr = CHANNELS if IS_CHANNELS_LAST else 1
    area = height.to(tl.int64) * width
    plane = tl.where(has_image, image, 0).to(tl.int64) * area * CHANNELS
    plane += channel if IS_CHANNELS_LAST else channel * area
    if IS_CHANNELS_LAST and grad_maps is not None:
        pooled += (box * (rows * columns) + bin) * CHANNELS + channel
    else:
        pooled += (box * CHANNELS + channel) * (rows * columns) + bin

    result = tl.zeros((BLOCK_BINS, BLOCK_CHANNELS), tl.float32)
    winner = tl.full(result.shape, -1, tl.int64)
    if maps is not None:
        for i in range(steps_y):
            # Each row of samples has its own sum, which keeps the error of a huge bin small.
            total = tl.zeros_like(result)
            for j in range(steps_x):
                cell, exists = _locate(i, j, down, across, frame, (height, width), ROTATED)
                if IS_MAX:
                    sample = tl.zeros_like(result)
                    for each in tl.static_range(4):  # A fused multiply-add could break a tie.
                        address, is_read, weight = corner(maps + plane, cell, each, STRIDE)
                        sample += tl.load(address, is_read & is_channel, 0).to(tl.float32) * weight
                    # The first maximum wins, and NaN beats every number.
                    beats = (sample > result) | ((sample != sample) & (result == result))
                    wins = exists & (beats | (winner < 0))
                    result = tl.where(wins, sample, result)
                    winner = tl.where(wins, steps_x.to(tl.int64) * i + j, winner)
                else:
                    total = add_samples(total, maps + plane, cell, 1.0, is_channel, STRIDE)
            result += total
    if grad_maps is None:
        result = result if IS_MAX else result / samples
        tl.store(pooled, tl.where(has_image, result, float("nan")), is_bin & is_channel)
    else:
        grad = tl.load(pooled, is_bin & is_channel, 0).to(tl.float32)
        grad = grad if IS_MAX else grad / samples
        for i in range(steps_y):
            for j in range(steps_x):
                cell, exists = _locate(i, j, down, across, frame, (height, width), ROTATED)
                takes = is_channel
                if IS_MAX:
                    takes = is_channel & (winner == steps_x.to(tl.int64) * i + j)
                scatter(grad, grad_maps + plane, cell, takes, STRIDE)


@kernel
def transpose(
    source: tl.tensor,
    target: tl.tensor,
    pixels: tl.int32,
    CHANNELS: tl.constexpr,
    TO_CHANNELS_LAST: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Copies maps between the two dense layouts, and converts them to the target's dtype."""
    tiles = tl.cdiv(pixels, BLOCK_PIXELS)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = tl.program_id(0) % tiles * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    exists = (pixel < pixels) & (channel < CHANNELS)
    first = (image * CHANNELS + channel) * pixels + pixel
    last = (image * pixels + pixel) * CHANNELS + channel
    values = tl.load(source + (first if TO_CHANNELS_LAST else last), exists)
    tl.store(target + (last if TO_CHANNELS_LAST else first), values, exists)
