"""Overlaps of boxes, whose leading axes broadcast. common/boxes.h rounds upright ones just so."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

# A box that reaches further than this overlaps nothing. Its area could overflow float32.
_FARTHEST = 2.0**60
# Nor does a smaller rotated one. Its area could underflow.
_SMALLEST_AREA = 2.0**-120
# A rotated intersection this close to none or all of the smaller box is rounding.
_NOISE = 1e-12
# Pairs worked on at once.
PAIRS = 2**18

# Returns the intersection and both areas.
Intersect = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def ratio(
    intersection: Tensor, first: Tensor, second: Tensor, of_union: bool = True, floor: int = 0
) -> Tensor:
    divisor = first + second - intersection if of_union else first
    return torch.where(intersection > 0, intersection / divisor.clamp(min=floor), 0)


def upright(boxes: Tensor, dtype: torch.dtype) -> Tensor:
    """Ready for `intersect_upright`. One that is unusable is turned inside out."""
    boxes = boxes.to(torch.promote_types(dtype, torch.float32))
    usable = (boxes.abs() <= _FARTHEST).all(1, keepdim=True)
    return torch.where(usable, boxes, boxes.new_tensor([2, 2, 0, 0]))


def intersect_upright(a: Tensor, b: Tensor, offset: int) -> tuple[Tensor, Tensor, Tensor]:
    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    shared = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2]) + offset
    first, second = (area(x[..., 2:] - x[..., :2] + offset) for x in (a, b))
    return area(shared.clamp(min=0)), first, second


def rotated(boxes: Tensor, clockwise: bool) -> Tensor:
    """Ready for `intersect_rotated`: (x, y, half width, half height, cos, sin, area)."""
    # Other accelerators may have no float64.
    boxes = (boxes if boxes.is_cuda else boxes.cpu()).double()
    area = boxes[:, 2:3] * boxes[:, 3:4]
    usable = (boxes.abs() <= _FARTHEST).all(1, keepdim=True) & (area >= _SMALLEST_AREA)
    angle = boxes[:, 4:] if clockwise else -boxes[:, 4:]
    parts = [boxes[:, :2], boxes[:, 2:4].abs() / 2, angle.cos(), angle.sin(), area]
    return torch.where(usable, torch.cat(parts, 1), 0)


def intersect_rotated(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In the smaller box's frame, the area under the other's edges, each clamped into that box."""
    swap = a[..., 6:] > b[..., 6:]
    x, y, reach_x, reach_y, cos, sin, area = torch.where(swap, b, a).unbind(-1)
    other_x, other_y, width, height, other_cos, other_sin, _ = torch.where(swap, a, b).unbind(-1)
    dx, dy = other_x - x, other_y - y
    x, y = dx * cos + dy * sin, dy * cos - dx * sin
    cos, sin = other_cos * cos + other_sin * sin, other_sin * cos - other_cos * sin
    corners = [
        (x + (i * width * cos - j * height * sin), y + (i * width * sin + j * height * cos))
        for i, j in ((1, 1), (1, -1), (-1, -1), (-1, 1))
    ]
    edges = [_under_edge(*corners[i - 1], *corners[i], reach_x, reach_y) for i in range(4)]
    shared = torch.stack(edges).sum(0)
    shared = torch.where(shared > area * (1 - _NOISE), area, shared)
    return torch.where(shared > area * _NOISE, shared, 0), a[..., 6], b[..., 6]


def _under_edge(
    x0: Tensor, y0: Tensor, x1: Tensor, y1: Tensor, reach_x: Tensor, reach_y: Tensor
) -> Tensor:
    start, end = x0.clamp(-reach_x, reach_x), x1.clamp(-reach_x, reach_x)
    heights = [y0 + (y1 - y0) * ((x - x0) / (x1 - x0)) for x in (start, end)]
    low, high = torch.minimum(*heights), torch.maximum(*heights)
    bottom, top = low.clamp(-reach_y, reach_y), high.clamp(-reach_y, reach_y)
    above = (high - torch.maximum(low, reach_y)).clamp(min=0)
    below = (torch.minimum(high, -reach_y) - low).clamp(min=0)
    integral = (top - bottom) * (top + bottom) / 2 + reach_y * (above - below)
    mean = torch.where(high > low, integral / (high - low), top)
    return torch.where(start != end, (end - start) * mean, 0)
