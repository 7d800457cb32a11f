"""The launchers of the ops that test points against 3-D boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, working_dtype
from cvops.backends.cpu import backend


def _operands(points: Tensor, boxes: Tensor) -> list[Tensor]:
    return [as_dense(each, working_dtype(points)) for each in (points, boxes)]


def _membership(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    shape = (*points.shape[:2], boxes.shape[1]) if every_box else points.shape[:2]
    result = new_output(points.new_empty(0, dtype=torch.int32), shape)
    launch("points_in_boxes", *_operands(points, boxes), result)
    return result


def _points_of_boxes(points: Tensor, boxes: Tensor, count: int) -> Tensor:
    result = points.new_empty(*boxes.shape[:2], count, dtype=torch.int32)
    launch("points_of_boxes", *_operands(points.mT, boxes), result)
    return result


def _points_of_cells(
    points: Tensor, boxes: Tensor, size: Sequence[int], capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    counts = points.new_empty(len(boxes), *size, dtype=torch.int32)
    ends = points.new_empty(len(boxes), dtype=torch.int64)
    operands = *_operands(points.mT, boxes), counts, ends
    launch("points_of_box_cells", *operands, None, None, most=capacity - 1)
    total = int(ends.sum())
    ends.cumsum_(0)
    members, cells = ends.new_empty(total), ends.new_empty(total)
    launch("points_of_box_cells", *operands, members, cells, most=capacity - 1)
    return members, cells, counts.flatten()


backend.register("points_in_boxes", _membership)
backend.register("points_of_boxes", _points_of_boxes)
backend.register("points_of_box_cells", _points_of_cells)
