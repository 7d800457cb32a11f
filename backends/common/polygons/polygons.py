"""The launchers of the ops on point sets, and of the differentiable IoU."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.boxes.boxes import widened
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch, register


def _run(kernel: str, inputs: tuple[Tensor, ...], *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Runs a kernel on new results of `shapes`, and returns them in the first input's dtype."""
    operands = [as_portable(each) for each in inputs]
    results = [new_output(operands[0], shape) for shape in shapes]
    launch(kernel, *operands, *results)
    return tuple(each.to(inputs[0].dtype) for each in results)


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    result = new_output(points.new_empty(0, dtype=torch.float32), (len(points), len(polygons)))
    launch("points_in_polygons", *widened(points, polygons), result)
    return result


def _iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    first = as_portable(boxes1)
    result = first.new_empty(boxes1.shape[:2])
    launch("diff_iou_rotated", first, as_portable(boxes2), None, result, None)
    return result.to(boxes1.dtype)


def _iou_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    boxes = as_portable(boxes1), as_portable(boxes2)
    gradients = [x.new_empty(x.shape) if need else None for x, need in zip(boxes, needs)]
    launch("diff_iou_rotated", *boxes, as_portable(grad), *gradients)
    return gradients


register("convex_iou", lambda a, b: _run("convex_iou", (a, b), (len(a), len(b)))[0])
register("convex_giou", lambda a, b: _run("convex_giou", (a, b), (len(a),), a.shape))
register("min_area_polygons", lambda sets: _run("min_area_polygons", (sets,), (len(sets), 8))[0])
register("points_in_polygons", _points_in_polygons)
register("diff_iou_rotated", _iou, _iou_backward)
