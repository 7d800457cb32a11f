from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cvops.backends import boxes
from cvops.backends.boxes import as_classes, most_kept, widened
from cvops.backends.cpu import backend, launch
from cvops.registry.tensors import falling_order

# In the order of Method in soft_nms.cpp.
_METHODS = ("naive", "linear", "gaussian")


def _suppress(
    candidates: Tensor, order: Tensor, classes: Tensor | None, options: list[float], most: int
) -> Tensor:
    kept, count = order.new_empty(most), order.new_empty(())
    launch("nms", candidates, order, classes, options, kept, count, torch.empty_like(order))
    return kept[: int(count)].clone()


def _match(dets: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    order = falling_order(dets[:, 4])
    kept, count, keepers = torch.empty_like(order), order.new_empty(()), torch.empty_like(order)
    launch("nms", *widened(dets[:, :4]), order, None, [threshold, 0, True], kept, count, keepers)
    return order, keepers


def _soft(
    candidates: Tensor, scores: Tensor, classes: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    threshold, max_num, offset, sigma, min_score, method = options
    candidates, numbers = widened(candidates, scores.nan_to_num(-math.inf, math.inf, -math.inf))
    decayed = numbers.new_empty(most_kept(len(scores), max_num))
    kept, count = (
        torch.empty_like(decayed, dtype=torch.int64),
        scores.new_empty((), dtype=torch.int64),
    )
    settings = [threshold, offset, sigma, min_score, _METHODS.index(method)]
    launch("soft_nms", candidates, numbers, as_classes(classes), settings, kept, decayed, count)
    return kept[: int(count)].clone(), decayed[: int(count)].to(scores.dtype, copy=True)


boxes.register(backend, launch, _suppress)
backend.register("nms_match", _match)
backend.register("soft_nms", _soft)
