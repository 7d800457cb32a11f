from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import first_places, pieces
from cvops.registry.tensors import common_dtype


def _local(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along a box's two sides from its centre, and whether it holds the point. They broadcast."""
    px, py, pz = (points[..., i] for i in range(3))
    x, y, z, dx, dy, dz, angle = (boxes[..., i] for i in range(7))
    # Rounded from float64, since float32's last bit differs between libraries.
    wide = angle if angle.device.type == "mps" else angle.double()
    cos, sin = wide.cos().to(angle.dtype), wide.sin().to(angle.dtype)
    u, v = (px - x) * cos + (py - y) * sin, (py - y) * cos - (px - x) * sin
    return u, v, (u.abs() < dx / 2) & (v.abs() < dy / 2) & (pz >= z) & (pz <= z + dz)


def _operands(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    dtype = common_dtype(points, boxes)
    return points.to(dtype), boxes.to(dtype)


def _membership(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    (points, boxes), (batch, count, _) = _operands(points, boxes), boxes.shape
    shape = (*points.shape[:2], count) if every_box else points.shape[:2]
    result = points.new_empty(shape, dtype=torch.int32)
    for part in pieces(points.shape[1], batch * count):
        holds = _local(points[:, part, None], boxes[:, None])[2]
        result[:, part] = (holds if every_box else first_places(holds, 1)[..., 0]).int()
    return result


def _points_of_boxes(points: Tensor, boxes: Tensor, count: int) -> Tensor:
    points, boxes = _operands(points, boxes)
    result = points.new_empty(*boxes.shape[:2], count, dtype=torch.int64)
    slots = torch.arange(count, device=points.device)
    for part in pieces(boxes.shape[1], len(points) * (points.shape[1] + count)):
        first = first_places(_local(points[:, None], boxes[:, part, None])[2], count)
        found = (first >= 0).sum(2, keepdim=True).clamp(min=1)
        result[:, part] = first.gather(2, slots - slots // found * found)
    starts = torch.arange(len(points), device=points.device)[:, None, None] * points.shape[1]
    return torch.where(result < 0, result, result + starts)


def _points_of_cells(
    points: Tensor, boxes: Tensor, size: Sequence[int], capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    points, boxes = _operands(points, boxes)
    found = [
        _local(points, boxes[part, None])[2].flatten().nonzero()[:, 0] + part.start * len(points)
        for part in pieces(max(len(boxes), 1), len(points))
    ]
    pairs = torch.cat(found)
    box = pairs // max(len(points), 1)
    point = pairs - box * len(points)
    inside, holders, cells = points[point], boxes[box], box
    u, v, _ = _local(inside, holders)
    offsets = u + holders[:, 3] / 2, v + holders[:, 4] / 2, inside[:, 2] - holders[:, 2]
    for axis, (offset, count) in enumerate(zip(offsets, size)):
        side = holders[:, 3 + axis]
        place = (offset / (side / torch.full_like(side, count))).nan_to_num(0)
        cells = cells * count + place.clamp(0, count - 1).long()
    totals = torch.bincount(cells, minlength=len(boxes) * math.prod(size))
    order = cells.sort(stable=True, dim=0)[1]
    kept = order.argsort() - (totals.cumsum(0) - totals)[cells] < capacity - 1
    return point[kept], cells[kept], totals.clamp(max=capacity - 1).int()


backend.register("points_in_boxes", _membership)
backend.register("points_of_boxes", _points_of_boxes)
backend.register("points_of_box_cells", _points_of_cells)
