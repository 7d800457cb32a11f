"""The launchers of overlaps and suppression, for either native backend."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends.memory import new_output
from cvops.backends.native import Launch, as_dense
from cvops.backends.python.nms import visiting_order
from cvops.registry import Backend

# suppress(boxes, order, classes, options, most to keep) returns the kept boxes' indices. The
# options are as `Criterion` in common/boxes.h reads them.
Suppress = Callable[[Tensor, Tensor, Tensor | None, list[float], int], Tensor]


def register(backend: Backend, launch: Launch, suppress: Suppress) -> None:
    for op in "bbox_overlaps", "box_iou_rotated":
        backend.register(op, partial(_overlaps, launch))
    for op in "nms", "nms_rotated":
        backend.register(op, partial(_nms, suppress))


def widened(*tensors: Tensor) -> list[Tensor]:
    """Contiguous, and all float32 or all float64."""
    wide = any(each.dtype == torch.float64 for each in tensors)
    return [as_dense(each, torch.float64 if wide else torch.float32) for each in tensors]


def as_classes(classes: Tensor | None) -> Tensor | None:
    return None if classes is None else as_dense(classes, torch.int64)


def most_kept(count: int, max_num: int) -> int:
    return min(count, max_num) if max_num > 0 else count


def _overlaps(
    launch: Launch, bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, option: int
) -> Tensor:
    """The option is an upright box's offset, or whether a rotated one turns clockwise."""
    output = new_output(bboxes1, (len(bboxes1),) if aligned else (len(bboxes1), len(bboxes2)))
    launch("box_overlaps", *widened(bboxes1, bboxes2), int(option), mode == "iou", output)
    return output


def _nms(
    suppress: Suppress, boxes: Tensor, scores: Tensor, classes: Tensor | None, *options: Any
) -> Tensor:
    threshold, max_num, option, *score_threshold = options
    order = visiting_order(scores, *score_threshold)
    if len(order) == 0:
        return order.clone()
    most = most_kept(len(order), max_num)
    return suppress(widened(boxes)[0], order, as_classes(classes), [threshold, option, False], most)
