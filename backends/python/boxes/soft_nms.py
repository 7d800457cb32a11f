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
    """Ties go to the earliest place in a list, which is reordered just as mmcv reorders it."""
    device, dtype = boxes.device, scores.dtype
    ready = _boxes.upright(boxes.cpu(), torch.promote_types(boxes.dtype, dtype))
    scores = scores.cpu().to(ready.dtype).nan_to_num(-math.inf, math.inf, -math.inf)
    classes = None if classes is None else classes.cpu()
    waiting = torch.arange(len(ready))
    emitted: list[int] = []
    while len(waiting) and not 0 < max_num <= len(emitted):
        place = int(scores[waiting].argmax())
        if not scores[waiting[place]] >= min_score:  # only the first can be
            break
        emitted.append(best := int(waiting[place]))
        waiting[place] = int(waiting[0])
        waiting = waiting[1:]
        iou = _boxes.ratio(*_boxes.intersect_upright(ready[best], ready[waiting], offset))
        if method == "gaussian":
            # Rounded from float64, since float32's last bit differs between libraries.
            factors = (-iou.double().square() / sigma).exp().to(iou.dtype)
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
