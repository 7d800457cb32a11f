"""`iou3d_cuda`, which is OpenPCDet's extension with boxes as (x1, y1, x2, y2, angle)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.compat._adapters.driving.mmdet3d.conventions import convention
from cvops.compat._adapters.points.openpcdet import overlaps

__all__ = ["boxes_iou_bev_gpu", "boxes_overlap_bev_gpu", "nms_gpu", "nms_normal_gpu"]

# Before 1.0.0rc0, a box is turned by minus its angle.
_SIGNS = {"*angle_cos+(p.y-center.y)*angle_sin": -1, "*angle_cos-(p.y-center.y)*angle_sin": 1}


def _centred(boxes: Tensor) -> Tensor:
    low, high, angle = boxes.detach().split(2, 1)
    heading, unused = convention("iou3d", "iou3d_kernel.cu", _SIGNS) * angle, torch.ones_like(angle)
    return torch.cat([(low + high) / 2, unused, high - low, unused, heading], 1)


def boxes_overlap_bev_gpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    overlaps.boxes_overlap_bev_gpu(_centred(boxes), _centred(others), out)


def boxes_iou_bev_gpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    overlaps.boxes_iou_bev_gpu(_centred(boxes), _centred(others), out)


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float, device_index: int | None) -> int:
    return overlaps.nms_gpu(_centred(boxes), keep, threshold)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float, device_index: int | None) -> int:
    return overlaps.nms_normal_gpu(_centred(boxes), keep, threshold)
