"""The launchers of `nms_match` and `soft_nms`, which are sequential and have no CUDA kernel."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.common.boxes.boxes import as_classes, most_kept, widened
from cvops.backends.common.core.native import launch
from cvops.backends.cpu import backend
from cvops.registry.tensors import descending_argsort


def _match(dets: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    order = descending_argsort(dets[:, 4])
    kept, keepers = torch.empty_like(order), torch.empty_like(order)
    operands = *widened(dets[:, :4]), order, None, kept, keepers
    launch("nms_with_keepers", *operands, threshold=threshold, box_option=0, inclusive=True)
    return order, keepers


def _soft(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    threshold: float,
    max_num: int,
    offset: int,
    sigma: float,
    min_score: float,
    method: str,
) -> tuple[Tensor, Tensor]:
    boxes, numbers = widened(boxes, scores.nan_to_num(-math.inf, math.inf, -math.inf))
    decayed = numbers.new_empty(most_kept(len(scores), max_num))
    kept = torch.empty_like(decayed, dtype=torch.int64)
    (count,) = launch(
        "soft_nms",
        boxes,
        numbers,
        as_classes(classes),
        kept,
        decayed,
        threshold=threshold,
        offset=offset,
        sigma=sigma,
        min_score=min_score,
        method=method,
    )
    return kept[:count].clone(), decayed[:count].to(scores.dtype, copy=True)


backend.register("nms_match", _match)
backend.register("soft_nms", _soft)
