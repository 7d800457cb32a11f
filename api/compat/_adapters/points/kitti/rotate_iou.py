"""The module `rotate_iou` of KITTI's metric."""

from __future__ import annotations

import numpy as np
import torch

from cvops import box_iou_rotated

__all__ = ["rotate_iou_gpu_eval"]


def rotate_iou_gpu_eval(
    boxes: np.ndarray, query_boxes: np.ndarray, criterion: int = -1, device_id: int = 0
) -> np.ndarray:
    """Returns the (N, K) overlaps of boxes (x, y, w, h, angle), which it computes on the CPU.

    `criterion` is -1 for the IoU, 0 for the intersection over the query's area, 1 for that over the
    box's area, and anything else for the intersection itself.
    """
    first, second = _as_tensor(boxes), _as_tensor(query_boxes)
    if criterion == -1:
        overlaps = box_iou_rotated(first, second, clockwise=False)
    elif criterion == 0:
        overlaps = box_iou_rotated(second, first, "iof", clockwise=False).T
    else:
        overlaps = box_iou_rotated(first, second, "iof", clockwise=False)
        if criterion != 1:
            overlaps = overlaps * first[:, 2:4].prod(1, keepdim=True)
    return overlaps.contiguous().numpy()


def _as_tensor(boxes: np.ndarray) -> torch.Tensor:
    """KITTI gives its DontCare regions sides of -1, which the original reads as 1."""
    tensor = torch.from_numpy(np.array(boxes, np.float32).reshape(len(boxes), 5))
    tensor[:, 2:4].abs_()
    return tensor
