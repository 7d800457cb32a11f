"""Intersections of boxes, whose leading axes broadcast.

The native kernels round axis-aligned boxes in the same way, so all backends keep the same boxes.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cvops.backends.python.core._wide import Wide, cos_and_sin, wide
from cvops.backends.python.points._search import chunks

# A box with a number beyond this overlaps nothing, since its area could overflow float32.
_MAX_COORDINATE = 2.0**60
# A rotated box with less area than this overlaps nothing, since its area could underflow.
_SMALLEST_AREA = 2.0**-120
# A rotated intersection within this fraction of none or all of the smaller box is snapped to that,
# since the difference is rounding error.
_EPSILON = 1e-12
# A pair of boxes takes about as much memory as this many pairs of points.
UPRIGHT_COST, _ROTATED_COST = 4, 96


def ratio(
    intersection: Wide, first: Wide, second: Wide, of_union: bool = True, floor: int = 0
) -> Wide:
    divisor = first + second - intersection if of_union else first
    return torch.where(intersection > 0, intersection / divisor.clamp(min=floor), 0)


def upright(boxes: Tensor, dtype: torch.dtype) -> Tensor:
    """Prepares boxes for `intersect_upright`. An unusable one becomes an inverted, empty box."""
    boxes = boxes.to(torch.promote_types(dtype, torch.float32))
    usable = (boxes.abs() <= _MAX_COORDINATE).all(1, keepdim=True)
    return torch.where(usable, boxes, boxes.new_tensor([2, 2, 0, 0]))


def intersect_upright(a: Tensor, b: Tensor, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the area of the intersection, and the areas of both boxes."""

    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    def shared_side(i: int) -> Tensor:
        side = torch.minimum(a[..., i + 2], b[..., i + 2]) - torch.maximum(a[..., i], b[..., i])
        return (side + offset if offset else side).clamp(min=0)

    first, second = (area(x[..., 2:] - x[..., :2] + offset) for x in (a, b))
    return shared_side(0) * shared_side(1), first, second


def aligned_pairs(function: Callable[..., Tensor], cost: int, a: Wide, b: Wide) -> Tensor:
    """Computes `function(a, b)` a bounded number of rows at a time."""
    return torch.cat([function(a[part], b[part]) for part in chunks(max(len(a), 1), cost, a)])


def touching_pairs(
    function: Callable[..., Tensor], cost: int, a: Wide, b: Wide, bounds_a: Tensor, bounds_b: Tensor
) -> Tensor:
    """Returns a matrix of `function` for the pairs whose bounds touch, and of zeros for the rest.

    Bounds are (x1, y1, x2, y2). `function` takes aligned rows, each of which takes about as much
    memory as `cost` pairs of points. Most pairs are far apart, so this spares most of the work.
    """
    lows, highs = bounds_b[:, :2].T.contiguous(), bounds_b[:, 2:].T.contiguous()
    blocks = []
    for part in chunks(max(len(a), 1), len(b), bounds_a):
        x1, y1, x2, y2 = (bounds_a[part, i, None] for i in range(4))
        touches = (x1 <= highs[0]) & (y1 <= highs[1]) & (x2 >= lows[0]) & (y2 >= lows[1])
        pairs = touches.nonzero()
        rows, columns = pairs[:, 0], pairs[:, 1]
        values = aligned_pairs(lambda i, j: function(a[i], b[j]), cost, rows + part.start, columns)
        blocks.append(values.new_zeros(touches.shape).index_put_((rows, columns), values))
    return torch.cat(blocks) if len(blocks) > 1 else blocks[0]


def rotated(boxes: Tensor, clockwise: bool) -> Wide:
    """Prepares boxes for `rotated_ratios`: (x, y, half width, half height, cos, sin, area)."""
    rows = wide(boxes)
    area = rows[:, 2:3] * rows[:, 3:4]
    usable = (rows.abs() <= _MAX_COORDINATE).all(1, keepdim=True) & (area >= _SMALLEST_AREA)
    turn = cos_and_sin(rows[:, 4:] if clockwise else -rows[:, 4:])
    return torch.where(usable, torch.cat([rows[:, :2], rows[:, 2:4].abs() / 2, *turn, area], 1), 0)


def rotated_ratios(a: Wide, b: Wide, of_union: bool, aligned: bool, dtype: torch.dtype) -> Tensor:
    """Returns the IoU or IoF of aligned boxes, or of every pair."""

    def of_pairs(a: Wide, b: Wide) -> Tensor:
        return ratio(*_intersect_rotated(a, b), of_union).to(dtype)

    if aligned:
        return aligned_pairs(of_pairs, _ROTATED_COST, a, b)
    return touching_pairs(of_pairs, _ROTATED_COST, a, b, _bounds(a), _bounds(b))


def _bounds(boxes: Wide) -> Tensor:
    """Returns upright boxes around rotated ones, with a margin for float32's rounding."""
    rough = boxes.float().abs()
    reach = (rough[:, 2:4] * rough[:, 4:5] + rough[:, 2:4].flip(1) * rough[:, 5:6]) * 1.001
    return torch.cat([boxes[:, :2] - reach, boxes[:, :2] + reach], 1).float()


def _intersect_rotated(a: Wide, b: Wide) -> tuple[Wide, Wide, Wide]:
    """Intersects rotated boxes in the frame of the smaller one, where that is axis-aligned.

    The intersection is the sum of the signed areas under the other box's four edges, each clamped
    into the smaller box.
    """
    swap = a[:, 6:] > b[:, 6:]
    small, large = torch.where(swap, b, a), torch.where(swap, a, b)
    x, y, half_width, half_height, cos, sin, area = (small[:, i] for i in range(7))
    other_x, other_y, width, height, other_cos, other_sin = (large[:, i] for i in range(6))
    dx, dy = other_x - x, other_y - y
    centre = torch.stack([dx * cos + dy * sin, dy * cos - dx * sin])
    cos, sin = other_cos * cos + other_sin * sin, other_sin * cos - other_cos * sin
    along, across = width * torch.stack([cos, sin]), height * torch.stack([-sin, cos])
    diagonals = torch.stack([along + across, along - across])
    ends = centre + torch.cat([diagonals, -diagonals])
    shared = _under_edges(ends.roll(1, 0), ends, half_width, half_height).sum(0)
    shared = torch.where(shared > area * (1 - _EPSILON), area, shared)
    return torch.where(shared > area * _EPSILON, shared, 0), a[:, 6], b[:, 6]


def _under_edges(starts: Wide, ends: Wide, half_width: Wide, half_height: Wide) -> Wide:
    """The edges are (4, 2, pairs)."""
    x0, y0, x1, y1 = starts[:, 0], starts[:, 1], ends[:, 0], ends[:, 1]
    span = torch.stack([x0, x1]).clamp(-half_width, half_width)
    heights = y0 + (y1 - y0) * ((span - x0) / (x1 - x0))
    low, high = torch.minimum(heights[0], heights[1]), torch.maximum(heights[0], heights[1])
    floor = -half_height
    bottom, top = low.clamp(floor, half_height), high.clamp(floor, half_height)
    above = (high - torch.maximum(low, half_height)).clamp(min=0)
    below = (torch.minimum(high, floor) - low).clamp(min=0)
    integral = (top - bottom) * (top + bottom) / 2 + half_height * (above - below)
    mean = torch.where(high > low, integral / (high - low), top)
    return torch.where(span[0] != span[1], (span[1] - span[0]) * mean, 0)
