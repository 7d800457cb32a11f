"""Weighted sums of bilinear samples, which serve deformable attention, DCNv3 and DCNv4.

A program has some consecutive queries of one image and head, which tend to read the same pixels.
`LAYER` is a `Layer` of _launcher.py. DCN is attention over one level of `height` and `width`, with
a query for each pixel of a result that is `columns` wide, and it passes no `shapes` or `starts`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from cvops.backends.triton.core.bilinear import add_samples, add_slopes, scatter
from cvops.backends.triton.core.language import kernel


@triton.jit
def _program(queries: tl.tensor, pixels: tl.tensor, LAYER: tl.constexpr) -> tl.tuple:
    """Returns the head, where its values start, and its queries in the image and in the batch."""
    head, tile = tl.program_id(0) % LAYER.heads, tl.program_id(0) // LAYER.heads
    tiles = tl.cdiv(queries, LAYER.tile_rows)
    image = (tile // tiles).to(tl.int64)
    query = tile % tiles * LAYER.tile_rows + tl.arange(0, LAYER.tile_rows)[:, None]
    first_value = (image * pixels * LAYER.heads + head) * LAYER.channels
    return head.to(tl.int64), first_value, query, image * queries + query


@triton.jit
def _levels_are_valid(
    shapes: tl.tensor, starts: tl.tensor, pixels: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    """Returns whether the levels cover each pixel exactly once."""
    if shapes is None:
        return tl.full((), 1, tl.int1)
    else:
        level = tl.arange(0, LAYER.padded_levels)
        exists = level < LAYER.levels
        height = tl.load(shapes + 2 * level, exists, 0)
        width = tl.load(shapes + 2 * level + 1, exists, 0)
        start, area = tl.load(starts + level, exists, 0), height * width
        is_beyond = (height > pixels) | (width > pixels) | (start < 0) | (start > pixels - area)
        is_bad = (height < 0) | (width < 0) | ((height != 0) & (width != 0) & is_beyond)
        for other in range(LAYER.levels):
            first = tl.load(starts + other)
            count = tl.load(shapes + 2 * other) * tl.load(shapes + 2 * other + 1)
            overlaps = tl.maximum(start, first) < tl.minimum(start + area, first + count)
            is_bad |= overlaps & (level != other)
        return tl.sum(tl.where(is_bad, pixels.to(tl.int64) + 1, area)) == pixels


@triton.jit
def _level(
    shapes: tl.tensor,
    starts: tl.tensor,
    level: tl.tensor,
    is_valid: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """Returns a level's height, width and first pixel. An invalid table has only empty levels."""
    if shapes is None:
        return height, width, 0
    else:
        height = tl.load(shapes + 2 * level, is_valid, 0).to(tl.int32)
        width = tl.load(shapes + 2 * level + 1, is_valid, 0).to(tl.int32)
        return height, width, tl.load(starts + level, is_valid, 0)


@triton.jit
def _from_window(
    offset: tl.tensor,
    pixel: tl.tensor,
    tap: tl.tensor,
    scale: tl.tensor,
    AXIS: tl.constexpr,
    LAYER: tl.constexpr,
) -> tl.tuple:
    """Returns the position of a DCN's tap along one axis, and its derivative in the offset."""
    centre = LAYER.dilation[AXIS] * (LAYER.kernel_size[AXIS] - 1) // 2
    middle = pixel * LAYER.stride[AXIS] + centre - LAYER.padding[AXIS]
    return middle + scale * (tap * LAYER.dilation[AXIS] - centre + offset), scale


@triton.jit
def _from_location(
    location: tl.tensor, reference: tl.tuple, side: tl.tensor, LAYER: tl.constexpr
) -> tl.tuple:
    """Does the same for attention. In the fused op, `location` is an offset from `reference`."""
    side = side.to(tl.float32)
    slope = side
    if LAYER.reference_columns == 2:
        location, slope = reference[0] + tl.div_rn(location, side), 1.0
    elif LAYER.reference_columns == 4:
        step = tl.div_rn(location, tl.full(location.shape, LAYER.points, tl.float32))
        location = reference[0] + step * reference[1] * 0.5
        slope = side * reference[1] * (0.5 / LAYER.points)
    return location * side - 0.5, slope


@triton.jit
def _reference(
    references: tl.tensor, index: tl.tensor, is_query: tl.tensor, LAYER: tl.constexpr
) -> tl.tuple:
    """Returns the centre and the size of the fused op's references, in x and then in y."""
    x, y, width, height = 0, 0, 0, 0
    if LAYER.reference_columns:
        references += index * LAYER.reference_columns
        x = tl.load(references, is_query).to(tl.float32)
        y = tl.load(references + 1, is_query).to(tl.float32)
    if LAYER.reference_columns == 4:
        width = tl.load(references + 2, is_query).to(tl.float32)
        height = tl.load(references + 3, is_query).to(tl.float32)
    return (x, width), (y, height)


@triton.jit
def _locate(
    locations: tl.tensor,
    weights: tl.tensor,
    point: tl.tensor,
    is_query: tl.tensor,
    origin: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    LAYER: tl.constexpr,
) -> tl.tuple:
    """Returns a point's cell, its weight, and how far it moves in y and x as its location does."""
    x = tl.load(locations + 2 * point, is_query).to(tl.float32)
    y = tl.load(locations + 2 * point + 1, is_query).to(tl.float32)
    weight = tl.load(weights + point, is_query).to(tl.float32)
    if LAYER.is_dcn:
        query, columns, scale = origin
        rows = LAYER.kernel_size[0]
        tap = point  # Taps are numbered in column-major order within the window.
        if LAYER.remove_center:
            tap += (tap >= LAYER.kernel_size[1] // 2 * rows + rows // 2).to(tl.int32)
        y, slope_y = _from_window(y, query // columns, tap % rows, scale, 0, LAYER)
        x, slope_x = _from_window(x, query % columns, tap // rows, scale, 1, LAYER)
    else:
        x, slope_x = _from_location(x, origin[0], width, LAYER)
        y, slope_y = _from_location(y, origin[1], height, LAYER)
    # A NaN fails these comparisons, and so counts as outside.
    inside = is_query & (height * width > 0) & (x > -1) & (x < width) & (y > -1) & (y < height)
    x, y = tl.where(inside, x, 0), tl.where(inside, y, 0)
    top, left = tl.floor(y), tl.floor(x)
    cell = top.to(tl.int32), left.to(tl.int32), y - top, x - left, inside, height, width
    slope_y, slope_x = tl.where(inside, slope_y, 0), tl.where(inside, slope_x, 0)
    return cell, tl.where(inside, weight, 0), slope_y, slope_x


@kernel
def forward(
    value: tl.tensor,
    shapes: tl.tensor,
    starts: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    references: tl.tensor,
    output: tl.tensor,
    queries: tl.int32,
    pixels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    columns: tl.int32,
    offset_scale: tl.float32,
    LAYER: tl.constexpr,
) -> None:
    STRIDE: tl.constexpr = LAYER.heads * LAYER.channels
    head, first_value, query, row = _program(queries, pixels, LAYER)
    is_query, is_valid = query < queries, _levels_are_valid(shapes, starts, pixels, LAYER)
    locations += row * LAYER.location_strides[0] + head * LAYER.location_strides[1]
    weights += row * LAYER.weight_strides[0] + head * LAYER.weight_strides[1]
    channel = tl.program_id(1) * LAYER.tile_channels + tl.arange(0, LAYER.tile_channels)[None, :]
    is_channel = channel < LAYER.channels

    # An invalid table makes the results NaN, since raising would have to synchronise.
    zero_or_nan = tl.where(is_valid, 0.0, float("nan"))
    total = tl.broadcast_to(zero_or_nan, (LAYER.tile_rows, LAYER.tile_channels))
    for level in range(LAYER.levels):
        rows, row_length, start = _level(shapes, starts, level, is_valid, height, width)
        maps = value + first_value + start * STRIDE + channel
        if LAYER.is_dcn:
            origin = query, columns, offset_scale
        else:
            origin = _reference(references, row * LAYER.levels + level, is_query, LAYER)
        for index in range(LAYER.points):
            point = level * LAYER.points + index
            cell, weight, _, _ = _locate(
                locations, weights, point, is_query, origin, rows, row_length, LAYER
            )
            total = add_samples(total, maps, cell, weight, is_channel, STRIDE)
    tl.store(output + row * STRIDE + head * LAYER.channels + channel, total, is_query & is_channel)


@kernel
def backward(
    value: tl.tensor,
    shapes: tl.tensor,
    starts: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    references: tl.tensor,
    grad_output: tl.tensor,
    grad_value: tl.tensor,
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    grad_centres: tl.tensor,
    queries: tl.int32,
    pixels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    columns: tl.int32,
    offset_scale: tl.float32,
    LAYER: tl.constexpr,
) -> None:
    """`grad_centres` gets each point's share of the gradient of its reference's centre."""
    STRIDE: tl.constexpr = LAYER.heads * LAYER.channels
    head, first_value, query, row = _program(queries, pixels, LAYER)
    is_query, is_valid = query < queries, _levels_are_valid(shapes, starts, pixels, LAYER)
    first_location = row * LAYER.location_strides[0] + head * LAYER.location_strides[1]
    first_weight = row * LAYER.weight_strides[0] + head * LAYER.weight_strides[1]
    locations, weights = locations + first_location, weights + first_weight
    grad_output += row * STRIDE + head * LAYER.channels
    zero_or_nan = tl.where(is_valid, 0.0, float("nan"))
    if grad_value is not None:  # noqa: SIM102 (only this test is made when compiling)
        if not is_valid:
            # No pixel is sampled, so a query's program marks a share of them.
            for first_pixel in range(0, pixels, queries):
                pixel = first_pixel + query.to(tl.int64)
                for column in range(LAYER.channels):
                    address = grad_value + first_value + pixel * STRIDE + column
                    tl.store(address, zero_or_nan, is_query & (pixel < pixels))

    for level in range(LAYER.levels):
        rows, row_length, start = _level(shapes, starts, level, is_valid, height, width)
        if LAYER.is_dcn:
            origin = query, columns, offset_scale
        else:
            origin = _reference(references, row * LAYER.levels + level, is_query, LAYER)
        for index in range(LAYER.points):
            point = level * LAYER.points + index
            cell, weight, slope_y, slope_x = _locate(
                locations, weights, point, is_query, origin, rows, row_length, LAYER
            )
            sums = (tl.broadcast_to(zero_or_nan, weight.shape),) * 3
            for first_channel in range(0, LAYER.channels, LAYER.tile_channels):
                channel = first_channel + tl.arange(0, LAYER.tile_channels)[None, :]
                is_channel, maps = channel < LAYER.channels, first_value + start * STRIDE + channel
                grad = tl.load(grad_output + channel, is_query & is_channel, 0).to(tl.float32)
                if grad_weights is not None:
                    sums = add_slopes(sums, grad, value + maps, cell, is_channel, STRIDE)
                if grad_value is not None:
                    scatter(grad * weight, grad_value + maps, cell, is_channel, STRIDE)
            place = first_location + 2 * point + tl.arange(0, 2)[None, :]
            is_x = tl.arange(0, 2)[None, :] == 0
            per_pixel = weight * tl.where(is_x, sums[2], sums[1])
            if grad_weights is not None:
                tl.store(grad_weights + first_weight + point, sums[0], is_query)
                slope = tl.where(is_x, slope_x, slope_y)
                tl.store(grad_locations + place, per_pixel * slope, is_query)
            if grad_centres is not None:
                side = tl.where(is_x, row_length, rows)
                tl.store(grad_centres + place, per_pixel * side, is_query)
