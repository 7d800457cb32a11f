"""The IoU and IoF of boxes in plain PyTorch, a bounded number of pairs at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes
from cvops.backends.python.points._search import chunks


def upright(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(bboxes1.dtype, bboxes2.dtype)
    a, b = _boxes.upright(bboxes1, dtype), _boxes.upright(bboxes2, dtype)

    def of_pairs(a: Tensor, b: Tensor) -> Tensor:
        terms = _boxes.intersect_upright(a, b, offset)
        return _boxes.ratio(*terms, mode == "iou", offset).to(bboxes1.dtype)

    if aligned:
        return _boxes.aligned_pairs(of_pairs, _boxes.UPRIGHT_COST, a, b)
    parts = chunks(max(len(a), 1), _boxes.UPRIGHT_COST * len(b), a)
    return torch.cat([of_pairs(a[part, None], b) for part in parts]).contiguous()


def rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    a, b = _boxes.rotated(bboxes1, clockwise), _boxes.rotated(bboxes2, clockwise)
    return _boxes.rotated_ratios(a, b, mode == "iou", aligned, bboxes1.dtype)


backend.register("bbox_overlaps", upright)
backend.register("box_iou_rotated", rotated)
