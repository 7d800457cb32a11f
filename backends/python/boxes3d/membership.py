"""Which 3-D boxes contain which points, in plain PyTorch, by testing every pair."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._wide import rounded_cos_and_sin
from cvops.backends.python.points._search import chunks, first_true_indices
from cvops.registry.tensors import common_dtype


def _in_box_frame(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a point's x and y in a box's frame, and whether it is inside. Inputs broadcast."""
    px, py, pz = (points[..., i] for i in range(3))
    x, y, z, dx, dy, dz, cos, sin = (boxes[..., i] for i in range(8))
    to_x, to_y = px - x, py - y
    u, v = to_x * cos + to_y * sin, to_y * cos - to_x * sin
    return u, v, (u.abs() < dx / 2) & (v.abs() < dy / 2) & (pz >= z) & (pz <= z + dz)


def _operands(points: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Converts both to one dtype, and replaces each box's angle by its cosine and sine."""
    boxes = boxes.to(common_dtype(points, boxes))
    turn = rounded_cos_and_sin(boxes[..., 6:])
    return points.to(boxes.dtype), torch.cat([boxes[..., :6], *turn], -1)


def _membership(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    (points, boxes), (batch, count, _) = _operands(points, boxes), boxes.shape
    shape = (*points.shape[:2], count) if every_box else points.shape[:2]
    result = points.new_empty(shape, dtype=torch.int32)
    for part in chunks(points.shape[1], 2 * batch * count, points):
        contains = _in_box_frame(points[:, part, None], boxes[:, None])[2]
        result[:, part] = (contains if every_box else first_true_indices(contains, 1)[..., 0]).int()
    return result


def _points_of_boxes(points: Tensor, boxes: Tensor, count: int) -> Tensor:
    points, boxes = _operands(points, boxes)
    result = points.new_empty(*boxes.shape[:2], count, dtype=torch.int64)
    slots = torch.arange(count, device=points.device)
    for part in chunks(boxes.shape[1], len(points) * (2 * points.shape[1] + count), points):
        first = first_true_indices(_in_box_frame(points[:, None], boxes[:, part, None])[2], count)
        found = (first >= 0).sum(2, keepdim=True).clamp(min=1)
        result[:, part] = first.gather(2, slots - slots // found * found)
    starts = torch.arange(len(points), device=points.device)[:, None, None] * points.shape[1]
    return torch.where(result < 0, result, result + starts)


def _points_of_cells(
    points: Tensor, boxes: Tensor, size: Sequence[int], capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    points, boxes = _operands(points, boxes)
    found = [
        _in_box_frame(points, boxes[part, None])[2].flatten().nonzero()[:, 0]
        + part.start * len(points)
        for part in chunks(max(len(boxes), 1), 2 * len(points), points)
    ]
    pairs = torch.cat(found)
    box = pairs // max(len(points), 1)
    point = pairs - box * len(points)
    inside, their_boxes, cells = points[point], boxes[box], box
    u, v, _ = _in_box_frame(inside, their_boxes)
    offsets = u + their_boxes[:, 3] / 2, v + their_boxes[:, 4] / 2, inside[:, 2] - their_boxes[:, 2]
    for axis, (offset, count) in enumerate(zip(offsets, size)):
        side = their_boxes[:, 3 + axis]
        coordinate = (offset / (side / torch.full_like(side, count))).nan_to_num(0)
        cells = cells * count + coordinate.clamp(0, count - 1).long()
    totals = torch.bincount(cells, minlength=len(boxes) * math.prod(size))
    order = cells.sort(stable=True, dim=0)[1]
    kept = order.argsort() - (totals.cumsum(0) - totals)[cells] < capacity - 1
    return point[kept], cells[kept], totals.clamp(max=capacity - 1).int()


backend.register("points_in_boxes", _membership)
backend.register("points_of_boxes", _points_of_boxes)
backend.register("points_of_box_cells", _points_of_cells)
