"""Intersections of boxes, whose leading axes broadcast.

The native kernels round axis-aligned boxes in the same way, so all backends keep the same boxes.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

# A box with a number beyond this overlaps nothing, since its area could overflow float32.
_MAX_COORDINATE = 2.0**60
# A rotated box with less area than this overlaps nothing, since its area could underflow.
_SMALLEST_AREA = 2.0**-120
# A rotated intersection within this fraction of none or all of the smaller box is snapped to that,
# since the difference is rounding error.
_EPSILON = 1e-12
# This many pairs of boxes are compared at once, which bounds the memory.
PAIRS = 2**18

# Such a function returns the area of the intersection, and the areas of both boxes.
Intersect = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def ratio(
    intersection: Tensor, first: Tensor, second: Tensor, of_union: bool = True, floor: int = 0
) -> Tensor:
    divisor = first + second - intersection if of_union else first
    return torch.where(intersection > 0, intersection / divisor.clamp(min=floor), 0)


def upright(boxes: Tensor, dtype: torch.dtype) -> Tensor:
    """Prepares boxes for `intersect_upright`. An unusable one becomes an inverted, empty box."""
    boxes = boxes.to(torch.promote_types(dtype, torch.float32))
    usable = (boxes.abs() <= _MAX_COORDINATE).all(1, keepdim=True)
    return torch.where(usable, boxes, boxes.new_tensor([2, 2, 0, 0]))


def intersect_upright(a: Tensor, b: Tensor, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    shared = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2]) + offset
    first, second = (area(x[..., 2:] - x[..., :2] + offset) for x in (a, b))
    return area(shared.clamp(min=0)), first, second


def rotated(boxes: Tensor, clockwise: bool) -> Tensor:
    """Prepares boxes for `intersect_rotated`: (x, y, half width, half height, cos, sin, area)."""
    # Other accelerators may have no float64.
    boxes = (boxes if boxes.is_cuda else boxes.cpu()).double()
    area = boxes[:, 2:3] * boxes[:, 3:4]
    usable = (boxes.abs() <= _MAX_COORDINATE).all(1, keepdim=True) & (area >= _SMALLEST_AREA)
    angle = boxes[:, 4:] if clockwise else -boxes[:, 4:]
    parts = [boxes[:, :2], boxes[:, 2:4].abs() / 2, angle.cos(), angle.sin(), area]
    return torch.where(usable, torch.cat(parts, 1), 0)


def intersect_rotated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Intersects rotated boxes in the frame of the smaller one, where that is axis-aligned.

    The intersection is the sum of the signed areas under the other box's four edges, each clamped
    into the smaller box.
    """
    swap = a[..., 6:] > b[..., 6:]
    x, y, half_width, half_height, cos, sin, area = torch.where(swap, b, a).unbind(-1)
    other_x, other_y, width, height, other_cos, other_sin, _ = torch.where(swap, a, b).unbind(-1)
    dx, dy = other_x - x, other_y - y
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = other_cos * cos + other_sin * sin, other_sin * cos - other_cos * sin
    corners = [
        (x + (i * width * cos - j * height * sin), y + (i * width * sin + j * height * cos))
        for i, j in ((1, 1), (1, -1), (-1, -1), (-1, 1))
    ]
    edges = [_under_edge(*corners[i - 1], *corners[i], half_width, half_height) for i in range(4)]
    shared = torch.stack(edges).sum(0)
    shared = torch.where(shared > area * (1 - _EPSILON), area, shared)
    return torch.where(shared > area * _EPSILON, shared, 0), a[..., 6], b[..., 6]


def _under_edge(
    x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor, half_width: Tensor, half_height: Tensor
) -> Tensor:
    start, end = x0.clamp(-half_width, half_width), x1.clamp(-half_width, half_width)
    heights = [y0 + (y1 - y0) * ((x - x0) / (x1 - x0)) for x in (start, end)]
    low, high = torch.minimum(*heights), torch.maximum(*heights)
    bottom, top = low.clamp(-half_height, half_height), high.clamp(-half_height, half_height)
    above = (high - torch.maximum(low, half_height)).clamp(min=0)
    below = (torch.minimum(high, -half_height) - low).clamp(min=0)
    integral = (top - bottom) * (top + bottom) / 2 + half_height * (above - below)
    mean = torch.where(high > low, integral / (high - low), top)
    return torch.where(start != end, (end - start) * mean, 0)
