"""Greedy non-maximum suppression in plain PyTorch, a chunk of candidates at a time."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes
from cvops.registry.tensors import descending_argsort

# This many candidates are decided at once.
_CHUNK = math.isqrt(_boxes.PAIRS)

# Such a function takes the indices of earlier and of later boxes, and returns a boolean matrix of
# which earlier box would suppress which later one.
Suppresses = Callable[[Tensor, Tensor], Tensor]


def visiting_order(scores: Tensor, score_threshold: float = 0) -> Tensor:
    order = descending_argsort(scores)
    if score_threshold <= 0:
        return order
    passes = scores.to(torch.promote_types(scores.dtype, torch.float32)) > score_threshold
    return order[: int(passes.sum())]


def greedy(suppresses: Suppresses, order: Tensor, classes: Tensor | None, max_num: int) -> Tensor:
    def within_class(earlier: Tensor, later: Tensor) -> Tensor:
        hits = suppresses(earlier, later)
        return hits if classes is None else hits & (classes[earlier, None] == classes[later])

    kept = order[:0]
    for first in range(0, len(order), _CHUNK):
        if 0 < max_num <= len(kept):
            break
        chunk = order[first : first + _CHUNK]
        for i in range(0, len(kept), _CHUNK):
            chunk = chunk[~within_class(kept[i : i + _CHUNK], chunk).any(0)]
        # A box is kept if no earlier kept box suppresses it. This iterates to that fixed point, and
        # each iteration decides at least one more box.
        hits = within_class(chunk, chunk).triu(1)
        is_kept = torch.ones_like(chunk, dtype=torch.bool)
        while not torch.equal(is_kept, updated := ~(hits & is_kept[:, None]).any(0)):
            is_kept = updated
        kept = torch.cat([kept, chunk[is_kept]])
    return kept[: max_num if max_num > 0 else None].clone()


def _upright_iou(boxes: Tensor, offset: int) -> Suppresses:
    prepared = _boxes.upright(boxes, boxes.dtype)
    return lambda i, j: _boxes.ratio(
        *_boxes.intersect_upright(prepared[i, None], prepared[j], offset)
    )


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
    prepared = _boxes.rotated(boxes, clockwise)

    def suppresses(i: Tensor, j: Tensor) -> Tensor:
        # float32 hides the last bits of float64, in which sines differ between devices.
        return (
            _boxes.ratio(*_boxes.intersect_rotated(prepared[i, None], prepared[j])).float()
            > threshold
        )

    order = visiting_order(scores).to(prepared.device)
    classes = None if classes is None else classes.to(prepared.device)
    return greedy(suppresses, order, classes, max_num).to(boxes.device)


def match(dets: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    order = visiting_order(dets[:, 4])
    iou, positions = _upright_iou(dets[order, :4], 0), torch.arange(len(order), device=dets.device)
    kept, keepers = greedy(lambda i, j: iou(i, j) >= threshold, positions, None, -1), positions
    step = max(1, _boxes.PAIRS // max(1, len(positions)))
    for i in range(0, len(kept), step):
        kept_chunk = kept[i : i + step]
        first = torch.where(
            iou(kept_chunk, positions) >= threshold, kept_chunk[:, None], len(positions)
        ).amin(0)
        keepers = torch.minimum(keepers, first)
    return order, keepers


backend.register("nms", upright)
backend.register("nms_rotated", rotated)
backend.register("nms_match", match)
