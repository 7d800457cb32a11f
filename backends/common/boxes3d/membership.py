"""Launchers of the ops that test points against 3-D boxes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register
from cvops.registry.tensors import common_dtype, reshaped


def _operands(points: Tensor, boxes: Tensor) -> list[Tensor]:
    return [as_dense(each, common_dtype(points, boxes)) for each in (points, boxes)]


def _xyz_and_boxes(points: Tensor, boxes: Tensor) -> list[Tensor]:
    """Returns the points as (..., 3, N), and the boxes, in one dtype.

    The CPU's SIMD loads need that layout to be contiguous. The CUDA kernels take any strides.
    """
    if points.is_cpu:
        return _operands(points.mT, boxes)
    dtype = common_dtype(points, boxes)
    return [points.to(dtype).mT, as_dense(boxes, dtype)]


def _membership(points: Tensor, boxes: Tensor, every_box: bool) -> Tensor:
    shape = (*points.shape[:2], boxes.shape[1]) if every_box else points.shape[:2]
    result = new_output(points.new_empty(0, dtype=torch.int32), shape)
    launch("points_in_boxes", *_operands(points, boxes), result)
    return result


def _points_of_boxes(points: Tensor, boxes: Tensor, count: int) -> Tensor:
    result = points.new_empty(*boxes.shape[:2], count, dtype=torch.int64)
    launch("points_of_boxes", *_xyz_and_boxes(points, boxes), result)
    return result


def _points_of_cells(
    points: Tensor, boxes: Tensor, size: Sequence[int], capacity: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the (point, cell) pairs in two passes: one counts them, and one writes them."""
    counts = points.new_empty(len(boxes), *size, dtype=torch.int32)
    ends = points.new_empty(len(boxes), dtype=torch.int64)
    operands = *_xyz_and_boxes(points, boxes), counts, ends
    # A cell keeps one point fewer than `capacity`, as in mmcv, whose first slot holds the count.
    launch("points_of_box_cells", *operands, None, None, max_points=capacity - 1)
    total = int(ends.cumsum_(0)[-1]) if len(ends) else 0
    members, cells = ends.new_empty(total), ends.new_empty(total)
    launch("points_of_box_cells", *operands, members, cells, max_points=capacity - 1)
    return members, cells, reshaped(counts, (counts.numel(),))


register("points_in_boxes", _membership)
register("points_of_boxes", _points_of_boxes)
register("points_of_box_cells", _points_of_cells)
