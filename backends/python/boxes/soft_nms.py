"""Soft-NMS in plain PyTorch, one kept box at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes


def forward(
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
    """Breaks ties as mmcv does, by position in a list that is reordered just as mmcv's is."""
    device, dtype = boxes.device, scores.dtype
    prepared = _boxes.upright(boxes.cpu(), torch.promote_types(boxes.dtype, dtype))
    scores = scores.cpu().to(prepared.dtype).nan_to_num(-math.inf, math.inf, -math.inf)
    classes = None if classes is None else classes.cpu()
    waiting = torch.arange(len(prepared))
    emitted: list[int] = []
    while len(waiting) and not 0 < max_num <= len(emitted):
        position = int(scores[waiting].argmax())
        if not scores[waiting[position]] >= min_score:  # only in the first iteration
            break
        emitted.append(best := int(waiting[position]))
        waiting[position] = int(waiting[0])
        waiting = waiting[1:]
        iou = _boxes.ratio(*_boxes.intersect_upright(prepared[best], prepared[waiting], offset))
        if method == "gaussian":
            # Python's floats are used, since float32's last bit differs between libraries.
            factors, touching = torch.ones_like(iou), iou.nonzero()[:, 0]
            decays = [math.exp(-x * x / sigma) for x in iou[touching].tolist()]
            factors[touching] = iou.new_tensor(decays)
        else:
            factors = torch.where(iou >= threshold, 1 - iou if method == "linear" else 0, 1)
        if classes is not None:
            factors = torch.where(classes[waiting] == classes[best], factors, 1)
        scores[waiting] *= factors
        waiting = _fill_gaps_from_the_end(waiting, scores[waiting] >= min_score)
    kept = torch.tensor(emitted, dtype=torch.int64)
    return kept.to(device), scores[kept].to(device, dtype)


def _fill_gaps_from_the_end(items: Tensor, stays: Tensor) -> Tensor:
    count = int(stays.sum())
    return items[:count].masked_scatter(~stays[:count], items[count:][stays[count:]].flip(0))


backend.register("soft_nms", forward)
