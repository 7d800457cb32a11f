"""The launchers of the IoU ops and of non-maximum suppression (NMS)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register
from cvops.backends.python.boxes.nms import visiting_order


def widened(*tensors: Tensor) -> list[Tensor]:
    """Returns the tensors contiguous, and all in float64 if any of them is, or else in float32."""
    wide = any(each.dtype == torch.float64 for each in tensors)
    return [as_dense(each, torch.float64 if wide else torch.float32) for each in tensors]


def as_classes(classes: Tensor | None) -> Tensor | None:
    return None if classes is None else as_dense(classes, torch.int64)


def most_kept(count: int, max_num: int) -> int:
    """Returns the most boxes that NMS can keep. A `max_num` of 0 or less sets no limit."""
    return min(count, max_num) if max_num > 0 else count


def _overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, option: int = 0
) -> Tensor:
    """`option` is the offset of axis-aligned boxes, or whether angles are clockwise."""
    output = new_output(bboxes1, bboxes1.shape[:1] + (() if aligned else bboxes2.shape[:1]))
    launch(
        "box_overlaps",
        *widened(bboxes1, bboxes2),
        output,
        box_option=int(option),
        of_union=mode == "iou",
    )
    return output


def _nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    option: int = 0,
    score_threshold: float = 0,
) -> Tensor:
    """`option` is as in `_overlaps`. Only the op for axis-aligned boxes has a score threshold."""
    order = visiting_order(scores, score_threshold)
    kept = order.new_empty(most_kept(order.shape[0], max_num))
    if order.shape[0] == 0:
        return kept
    operands = *widened(boxes), order, as_classes(classes), kept
    (count,) = launch(
        "nms", *operands, threshold=threshold, box_option=int(option), inclusive=False
    )
    return kept.resize_(count)


for _op in "bbox_overlaps", "box_iou_rotated", "box_iou_quadri":
    register(_op, _overlaps)
for _op in "nms", "nms_rotated", "nms_quadri":
    register(_op, _nms)
