"""The IoU and IoF of boxes in plain PyTorch, a bounded number of pairs at a time."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes import _boxes


def _overlaps(
    intersect: _boxes.Intersect,
    a: Tensor,
    b: Tensor,
    mode: str,
    aligned: bool,
    floor: int,
    dtype: torch.dtype,
) -> Tensor:
    step, rows = _boxes.PAIRS if aligned else max(1, _boxes.PAIRS // max(1, len(b))), []
    for i in range(0, max(1, len(a)), step):
        pairs = (a[i : i + step], b[i : i + step]) if aligned else (a[i : i + step, None], b)
        rows.append(_boxes.ratio(*intersect(*pairs), mode == "iou", floor).to(dtype))
    return torch.cat(rows).contiguous()


def upright(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(bboxes1.dtype, bboxes2.dtype)
    a, b = _boxes.upright(bboxes1, dtype), _boxes.upright(bboxes2, dtype)
    intersect = partial(_boxes.intersect_upright, offset=offset)
    return _overlaps(intersect, a, b, mode, aligned, offset, bboxes1.dtype)


def rotated(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> Tensor:
    a, b = _boxes.rotated(bboxes1, clockwise), _boxes.rotated(bboxes2, clockwise)
    return _overlaps(_boxes.intersect_rotated, a, b, mode, aligned, 0, bboxes1.dtype).to(
        bboxes1.device
    )


backend.register("bbox_overlaps", upright)
backend.register("box_iou_rotated", rotated)
