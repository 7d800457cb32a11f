"""NMS and box overlaps as standard ONNX operators."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.common.core.native import working_dtype
from cvops.backends.python.boxes import _boxes
from cvops.registry.onnx import NoOnnxForm, lowerings, node


def _nms(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    max_num: int,
    offset: int,
    score_threshold: float,
) -> Tensor:
    """Gives NonMaxSuppression ranks in place of scores, to keep our order of ties and NaN."""
    if iou_threshold < 0:
        raise NoOnnxForm("it needs an iou_threshold of at least 0")
    scores = scores.to(working_dtype(scores))
    scores, order = torch.where(scores.isnan(), -math.inf, scores).topk(scores.shape[0])
    ranks = (order.shape[0] - torch.arange(order.shape[0], device=order.device)).float()
    if score_threshold > 0:
        ranks = torch.where(scores > score_threshold, ranks, 0)
    by_class = ranks[None]
    if classes is not None:
        classes = classes.long().index_select(0, order)
        labels = node("Unique", 11, [classes], [None], torch.int64)
        by_class = torch.where(labels[:, None] == classes[None], by_class, 0)

    corners = _boxes.upright(boxes, boxes.dtype).index_select(0, order).float()
    starts = corners[:, :2]
    # NonMaxSuppression would swap an inverted box's corners, so such a box is made empty first.
    corners = torch.cat([starts, torch.maximum(starts, corners[:, 2:] + offset)], 1)
    max_boxes = order.new_tensor([max_num if max_num > 0 else 2**31 - 1])
    limits = max_boxes, ranks.new_tensor([min(iou_threshold, 1)]), ranks.new_tensor([0.5])
    inputs = corners[None], by_class[None], *limits
    selected = node("NonMaxSuppression", 11, inputs, [None, 3], torch.int64)[:, 2]

    is_kept = torch.zeros_like(order).scatter(0, selected, torch.ones_like(selected))
    if max_num > 0:
        is_kept = is_kept * (is_kept.cumsum(0) <= max_num)
    return order.index_select(0, is_kept.nonzero()[:, 0])


def _bbox_overlaps(first: Tensor, second: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(first.dtype, second.dtype)
    a, b = _boxes.upright(first, dtype), _boxes.upright(second, dtype)
    terms = _boxes.intersect_upright(a if aligned else a[:, None], b, offset)
    return _boxes.ratio(*terms, mode == "iou", offset).to(first.dtype)


lowerings.update(nms=_nms, bbox_overlaps=_bbox_overlaps)
