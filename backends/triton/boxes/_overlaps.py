"""The IoU of boxes that are named by index, as the Python backend defines it.

Indices broadcast against each other. Multiplications and additions must not be fused.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

# A box with a number beyond this overlaps nothing, and nor does a rotated one of less area.
_MAX_COORDINATE, _SMALLEST_AREA = tl.constexpr(2.0**60), tl.constexpr(2.0**-120)
# An intersection within this fraction of none or all of the smaller box is snapped to that.
_EPSILON = tl.constexpr(1e-12)


@triton.jit
def _load_four(box: tl.tensor) -> Any:
    """Returns a box's first four numbers, and whether they are all usable."""
    a, b, c, d = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
    is_usable = (tl.abs(a) <= _MAX_COORDINATE) & (tl.abs(b) <= _MAX_COORDINATE)
    return a, b, c, d, is_usable & (tl.abs(c) <= _MAX_COORDINATE) & (tl.abs(d) <= _MAX_COORDINATE)


@triton.jit
def upright_iou(
    boxes: tl.tensor, first: tl.tensor, second: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    left, top, right, bottom, is_usable = _load_four(boxes + 4 * first)
    x1, y1, x2, y2, is_other_usable = _load_four(boxes + 4 * second)
    width = tl.minimum(right, x2) - tl.maximum(left, x1) + offset
    height = tl.minimum(bottom, y2) - tl.maximum(top, y1) + offset
    shared = tl.maximum(width, 0) * tl.maximum(height, 0)
    area = (right - left + offset) * (bottom - top + offset)
    union = area + (x2 - x1 + offset) * (y2 - y1 + offset) - shared
    return tl.where(is_usable & is_other_usable & (shared > 0), tl.div_rn(shared, union), 0)


@triton.jit
def _load_rotated(boxes: tl.tensor, turns: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """Returns (x, y, half width, half height, cos, sin, area). An unusable box has no area."""
    x, y, width, height, is_usable = _load_four(boxes + 5 * index)
    area = width.to(DTYPE) * height.to(DTYPE)
    is_usable &= tl.abs(tl.load(boxes + 5 * index + 4)) <= _MAX_COORDINATE
    return (
        x.to(DTYPE),
        y.to(DTYPE),
        tl.abs(width).to(DTYPE) * 0.5,
        tl.abs(height).to(DTYPE) * 0.5,
        tl.load(turns + 2 * index).to(DTYPE),
        tl.load(turns + 2 * index + 1).to(DTYPE),
        tl.where(is_usable & (area >= _SMALLEST_AREA), area, 0),
    )


@triton.jit
def _bounds(boxes: tl.tensor, turns: tl.tensor, index: tl.tensor) -> Any:
    """Returns the centre and half sides of a bounding box. They are NaN for an unusable box."""
    x, y, width, height, cos, sin, area = _load_rotated(boxes, turns, index, tl.float32)
    cos, sin, slack = tl.abs(cos), tl.abs(sin), tl.where(area > 0, 1 + 2.0**-18, float("nan"))
    return x, y, (width * cos + height * sin) * slack, (width * sin + height * cos) * slack


@triton.jit
def may_overlap(
    boxes: tl.tensor, turns: tl.tensor, first: tl.tensor, second: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """A quick test that passes for every pair that overlaps. Upright boxes have no `turns`."""
    if turns is None:
        left, top, right, bottom, _ = _load_four(boxes + 4 * first)
        x1, y1, x2, y2, _ = _load_four(boxes + 4 * second)
        return (
            tl.maximum(tl.maximum(left - x2, x1 - right), tl.maximum(top - y2, y1 - bottom))
            < offset
        )
    else:  # The distance between centres stays accurate far from the origin.
        x, y, width, height = _bounds(boxes, turns, first)
        other_x, other_y, other_width, other_height = _bounds(boxes, turns, second)
        is_near_in_x = tl.abs(x - other_x) <= width + other_width
        return is_near_in_x & (tl.abs(y - other_y) <= height + other_height)


@triton.jit
def _clamp(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, -limit), limit)


@triton.jit
def _area_under_edge(
    x0: tl.tensor, y0: tl.tensor, x1: tl.tensor, y1: tl.tensor, width: tl.tensor, height: tl.tensor
) -> tl.tensor:
    """Returns the signed area under an edge that is clamped into a box of these half sides."""
    start, end = _clamp(x0, width), _clamp(x1, width)
    first = y0 + (y1 - y0) * ((start - x0) / (x1 - x0))
    last = y0 + (y1 - y0) * ((end - x0) / (x1 - x0))
    low, high = tl.minimum(first, last), tl.maximum(first, last)
    bottom, top = _clamp(low, height), _clamp(high, height)
    above = tl.maximum(high - tl.maximum(low, height), 0)
    below = tl.maximum(tl.minimum(high, -height) - low, 0)
    integral = (top - bottom) * (top + bottom) * 0.5 + height * (above - below)
    mean = tl.where(high > low, integral / (high - low), top)
    return tl.where(start != end, (end - start) * mean, 0)


@triton.jit
def rotated_iou(
    boxes: tl.tensor, turns: tl.tensor, first: tl.tensor, second: tl.tensor, DTYPE: tl.constexpr
) -> Any:
    """Returns the IoU as computed in DTYPE, and a bound on its error if that is float32.

    In the frame of the smaller box, the intersection is the sum of the signed areas under the other
    box's edges.
    """
    swap = (
        _load_rotated(boxes, turns, first, DTYPE)[6] > _load_rotated(boxes, turns, second, DTYPE)[6]
    )
    small, large = tl.where(swap, second, first), tl.where(swap, first, second)
    x, y, width, height, cos, sin, area = _load_rotated(boxes, turns, small, DTYPE)
    dx, dy, u, v, large_cos, large_sin, large_area = _load_rotated(boxes, turns, large, DTYPE)
    dx, dy = dx - x, dy - y
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = large_cos * cos + large_sin * sin, large_sin * cos - large_cos * sin
    # A corner is off by under 16 roundings of `extent`, along edges of under 8 times its length.
    extent = width + height + u + v
    error = (extent * extent * 2.0**-15 + 2.0**-80) / (area + large_area)
    shared = tl.zeros_like(area)
    for corner in range(4):
        x0, y0 = x + (u * cos - v * sin), y + (u * sin + v * cos)
        u, v = tl.where(corner % 2 == 0, u, -u), tl.where(corner % 2 == 0, -v, v)
        x1, y1 = x + (u * cos - v * sin), y + (u * sin + v * cos)
        shared += _area_under_edge(x0, y0, x1, y1, width, height)
    shared = tl.where(shared > area * (1 - _EPSILON), area, shared)
    iou = tl.where(
        (shared > area * _EPSILON) & (area > 0), shared / (area + large_area - shared), 0
    )
    return iou.to(tl.float32), error
