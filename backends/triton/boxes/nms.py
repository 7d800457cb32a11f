"""Launchers of non-maximum suppression. Its memory is linear in the number of boxes."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python.boxes.nms import visiting_order
from cvops.backends.triton import backend
from cvops.backends.triton.core.angles import cos_and_sin, float64_refusal
from cvops.backends.triton.core.launch import LazyKernels, ceil_div, dtype_refusal, launch

kernels = LazyKernels("boxes._kernels")

# A chunk has this many words of 64 boxes.
_WORDS = 64
# The host waits after this many chunks, to see whether enough boxes are kept.
_CHUNKS_BETWEEN_CHECKS = 8


def _suppress(
    boxes: Tensor,
    turns: Tensor | None,
    classes: Tensor | None,
    order: Tensor,
    threshold: float,
    max_num: int,
    offset: int = 0,
) -> Tensor:
    count, boxes = len(order), boxes.float().contiguous()
    classes = None if classes is None else classes.contiguous()
    most_kept = min(count, max_num) if max_num > 0 else count
    marks = order.new_zeros(count + 1, dtype=torch.int32)
    masks = order.new_empty(min(ceil_div(count, 64), _WORDS), 64 * _WORDS)
    for chunk, first in enumerate(range(0, count, 64 * _WORDS), 1):
        state = order, marks, masks, first, count, most_kept
        launch(
            kernels.compare,
            (min(ceil_div(count - first, 64), _WORDS), len(masks)),
            *(boxes, turns, classes, *state, float(threshold), float(offset)),
            WORDS=_WORDS,
            num_warps=2,
            enable_fp_fusion=False,
        )
        launch(kernels.resolve, (1,), *state, WORDS=_WORDS, num_warps=8)
        if max_num > 0 and chunk % _CHUNKS_BETWEEN_CHECKS == 0 and int(marks[-1]) >= most_kept:
            break
    return order[: min(int(marks[-1]), most_kept)].clone()


def _upright(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    offset: int,
    score_threshold: float,
) -> Tensor:
    order = visiting_order(scores, score_threshold)
    return _suppress(boxes, None, classes, order, threshold, max_num, offset)


def _rotated(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    clockwise: bool,
) -> Tensor:
    order, turns = visiting_order(scores), cos_and_sin(boxes[:, 4] if clockwise else -boxes[:, 4])
    return _suppress(boxes, turns, classes, order, threshold, max_num)


def _refuse(*, boxes: Tensor) -> str | None:
    if boxes.shape[0] >= 2**30:
        return "it takes fewer than 2^30 boxes"
    return dtype_refusal(boxes) or (float64_refusal(boxes) if boxes.shape[1] == 5 else None)


backend.register("nms", _upright, refuse=_refuse)
backend.register("nms_rotated", _rotated, refuse=_refuse)
