"""Greedy non-maximum suppression in plain PyTorch, a chunk of candidates at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes
from cvops.backends.python.core._chunks import chunk_size
from cvops.backends.python.points._search import chunks
from cvops.registry.tensors import descending_argsort

# A CPU decides this many candidates at once.
_CHUNK = 512

# Such a function takes the indices of earlier and of later boxes, and returns a boolean matrix of
# which earlier box would suppress which later one.
Suppresses = Callable[[Tensor, Tensor], Tensor]


def visiting_order(scores: Tensor, score_threshold: float = 0) -> Tensor:
    order = descending_argsort(scores)
    if score_threshold <= 0:
        return order
    passes = scores.to(torch.promote_types(scores.dtype, torch.float32)) > score_threshold
    return order[: int(passes.sum())]


def _survivors(hits: Tensor) -> Tensor:
    """Returns which boxes no earlier kept box suppresses, given which would suppress which.

    It iterates to that fixed point, and each step decides at least one more box. An accelerator
    takes several steps before the host waits to see whether they changed anything.
    """
    counts, steps = hits.triu(1).float(), chunk_size(1, hits, 8)
    is_kept = hits.new_ones(len(hits))
    while True:
        for _ in range(steps):
            previous, is_kept = is_kept, is_kept.float() @ counts == 0
        if torch.equal(previous, is_kept):
            return is_kept


def greedy(suppresses: Suppresses, order: Tensor, classes: Tensor | None, max_num: int) -> Tensor:
    def within_class(earlier: Tensor, later: Tensor) -> Tensor:
        hits = suppresses(earlier, later)
        return hits if classes is None else hits & (classes[earlier, None] == classes[later])

    kept, size = order[:0], chunk_size(_CHUNK, order, 8)
    for first in range(0, len(order), size):
        if 0 < max_num <= len(kept):
            break
        chunk = order[first : first + size]
        for i in range(0, len(kept), size):
            chunk = chunk[~within_class(kept[i : i + size], chunk).any(0)]
        kept = torch.cat([kept, chunk[_survivors(within_class(chunk, chunk))]])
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
        ious = _boxes.rotated_ratios(prepared[i], prepared[j], True, False, torch.float32)
        return ious > threshold

    return greedy(suppresses, visiting_order(scores), classes, max_num)


def match(dets: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    order = visiting_order(dets[:, 4])
    iou, positions = _upright_iou(dets[order, :4], 0), torch.arange(len(order), device=dets.device)
    kept, keepers = greedy(lambda i, j: iou(i, j) >= threshold, positions, None, -1), positions
    for part in chunks(len(kept), _boxes.UPRIGHT_COST * len(positions), dets):
        kept_chunk = kept[part]
        first = torch.where(
            iou(kept_chunk, positions) >= threshold, kept_chunk[:, None], len(positions)
        ).amin(0)
        keepers = torch.minimum(keepers, first)
    return order, keepers


backend.register("nms", upright)
backend.register("nms_rotated", rotated)
backend.register("nms_match", match)
