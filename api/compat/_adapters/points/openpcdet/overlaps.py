"""`iou3d_nms_cuda`. Its functions write into their arguments."""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops.compat import Declined

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]


def _checked(boxes: Tensor) -> Tensor:
    """Older extensions of the same name take boxes by their corners, in five columns."""
    if boxes.shape[1:] != (7,):
        raise Declined(f"its boxes have the shape {tuple(boxes.shape)}, and not (N, 7)")
    return boxes.detach()


def _footprints(boxes: Tensor) -> Tensor:
    boxes = _checked(boxes)
    return torch.cat([boxes[:, :2], boxes[:, 3:5], boxes[:, 6:]], 1)


def boxes_overlap_bev_gpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    out.copy_(cvops.boxes_overlap_bev(_checked(boxes), _checked(others)))


def boxes_iou_bev_gpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    out.copy_(cvops.box_iou_rotated(_footprints(boxes), _footprints(others)))


def boxes_aligned_overlap_bev_gpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    first = _footprints(boxes)
    shares = cvops.box_iou_rotated(first, _footprints(others), "iof", aligned=True)
    out.copy_(torch.where(shares > 0, shares * first[:, 2] * first[:, 3], 0).view(out.shape))


def boxes_aligned_iou_bev_cpu(boxes: Tensor, others: Tensor, out: Tensor) -> None:
    overlaps = cvops.box_iou_rotated(_footprints(boxes), _footprints(others), aligned=True)
    out.copy_(overlaps.view(out.shape))


boxes_iou_bev_cpu = boxes_iou_bev_gpu
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu


def _write_kept(keep: Tensor, kept: Tensor) -> int:
    """Fills the start of `keep`, which is on the CPU, and returns the number of kept boxes."""
    keep[: len(kept)].copy_(kept)
    return len(kept)


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The caller has sorted the boxes best first, so giving all one score keeps that order."""
    return _write_kept(keep, cvops.nms3d(_checked(boxes), boxes.new_zeros(len(boxes)), threshold))


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    scores = boxes.new_zeros(len(boxes))
    return _write_kept(keep, cvops.nms3d_normal(_checked(boxes), scores, threshold))
