"""Registers the ops on point sets, and the differentiable IoU with its gradients."""

from __future__ import annotations

from torch import Tensor

from cvops.backends.common.core.native import as_portable, launch, planned, register


def _iou_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    boxes = as_portable(boxes1), as_portable(boxes2)
    gradients = [x.new_empty(x.shape) if need else None for x, need in zip(boxes, needs)]
    launch("diff_iou_rotated", *boxes, as_portable(grad), *gradients)
    return gradients


for _op in "convex_iou", "convex_giou", "min_area_polygons", "points_in_polygons":
    register(_op, planned(_op))
register("diff_iou_rotated", planned("diff_iou_rotated"), _iou_backward)
