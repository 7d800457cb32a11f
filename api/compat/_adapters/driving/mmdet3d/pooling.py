"""`roiaware_pool3d_ext`. Its functions write into their arguments."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters.driving.mmdet3d.conventions import convention
from cvops.compat._adapters.points.openpcdet.pooling import backward, pool_cells

__all__ = [
    "backward",
    "forward",
    "points_in_boxes_batch",
    "points_in_boxes_cpu",
    "points_in_boxes_gpu",
]

# Before 1.0.0rc0 a box is (x, y, bottom, w, l, h, a), and its length has the heading -(a + pi / 2).
_IS_TURNED = {"rot_angle=rz+M_PI/2;": True, "cosa=cos(-rz)": False}


def _converted(boxes: Tensor) -> Tensor:
    if not convention("roiaware_pool3d", "roiaware_pool3d_kernel.cu", _IS_TURNED):
        return boxes.detach()
    x, y, bottom, width, length, height, angle = boxes.detach().unbind(-1)
    return torch.stack([x, y, bottom, length, width, height, -(angle + math.pi / 2)], -1)


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    first_box = cvops.points_in_boxes_part(points, _converted(boxes))
    out.copy_(torch.where(first_box < 0, out, first_box))


def points_in_boxes_batch(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(cvops.points_in_boxes_all(points, _converted(boxes)))


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(cvops.points_in_boxes_all(points[None], _converted(boxes)[None])[0].T)


def forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    members: Tensor,
    pooled: Tensor,
    mode: int,
) -> None:
    pool_cells(_converted(rois), points, features, argmax, members, pooled, mode)
