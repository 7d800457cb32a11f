from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes
from cvops.registry.tensors import descending_argsort

# Candidates settled at once.
_CHUNK = math.isqrt(_boxes.PAIRS)

# From indices of earlier and later boxes, a matrix of which would remove which.
Removes = Callable[[Tensor, Tensor], Tensor]


def visiting_order(scores: Tensor, score_threshold: float = 0) -> Tensor:
    order = descending_argsort(scores)
    if score_threshold <= 0:
        return order
    passes = scores.to(torch.promote_types(scores.dtype, torch.float32)) > score_threshold
    return order[: int(passes.sum())]


def greedy(removes: Removes, order: Tensor, classes: Tensor | None, max_num: int) -> Tensor:
    def within_class(earlier: Tensor, later: Tensor) -> Tensor:
        hits = removes(earlier, later)
        return hits if classes is None else hits & (classes[earlier, None] == classes[later])

    kept = order[:0]
    for first in range(0, len(order), _CHUNK):
        if 0 < max_num <= len(kept):
            break
        chunk = order[first : first + _CHUNK]
        for i in range(0, len(kept), _CHUNK):
            chunk = chunk[~within_class(kept[i : i + _CHUNK], chunk).any(0)]
        # A box stays if no earlier one that stays removes it. Each round settles at least one more.
        hits = within_class(chunk, chunk).triu(1)
        stays = torch.ones_like(chunk, dtype=torch.bool)
        while not torch.equal(stays, again := ~(hits & stays[:, None]).any(0)):
            stays = again
        kept = torch.cat([kept, chunk[stays]])
    return kept[: max_num if max_num > 0 else None].clone()


def _upright_iou(boxes: Tensor, offset: int) -> Removes:
    ready = _boxes.upright(boxes, boxes.dtype)
    return lambda i, j: _boxes.ratio(*_boxes.intersect_upright(ready[i, None], ready[j], offset))


def upright(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    offset: int,
    score_threshold: float,
) -> Tensor:
    iou, order = _upright_iou(boxes, offset), visiting_order(scores, score_threshold)
    return greedy(lambda i, j: iou(i, j) > threshold, order, classes, max_num)


def rotated(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    clockwise: bool,
) -> Tensor:
    ready = _boxes.rotated(boxes, clockwise)

    def removes(i: Tensor, j: Tensor) -> Tensor:
        # float32 hides the last bits of float64, in which sines differ between devices.
        return _boxes.ratio(*_boxes.intersect_rotated(ready[i, None], ready[j])).float() > threshold

    order = visiting_order(scores).to(ready.device)
    classes = None if classes is None else classes.to(ready.device)
    return greedy(removes, order, classes, max_num).to(boxes.device)


def match(dets: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    order = visiting_order(dets[:, 4])
    iou, places = _upright_iou(dets[order, :4], 0), torch.arange(len(order), device=dets.device)
    kept, keepers = greedy(lambda i, j: iou(i, j) >= threshold, places, None, -1), places
    step = max(1, _boxes.PAIRS // max(1, len(places)))
    for i in range(0, len(kept), step):
        some = kept[i : i + step]
        first = torch.where(iou(some, places) >= threshold, some[:, None], len(places)).amin(0)
        keepers = torch.minimum(keepers, first)
    return order, keepers


backend.register("nms", upright)
backend.register("nms_rotated", rotated)
backend.register("nms_match", match)
