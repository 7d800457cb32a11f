"""Overlaps of rotated boxes."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from cvops.ops.boxes import _boxes
from cvops.registry import Operator
from cvops.registry.checks import asserted

__all__ = ["box_iou_rotated"]


@asserted
def _check(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool) -> None:
    _boxes.check_pairs(bboxes1, bboxes2, mode, aligned, 5)


_operator = Operator(
    "box_iou_rotated",
    "Tensor bboxes1, Tensor bboxes2, str mode, bool aligned, bool clockwise",
    differentiable=(),
    check=_check,
    output=_boxes.overlaps_like,
)


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: Literal["iou", "iof"] = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """Computes the IoU, or the IoF, of pairs of rotated boxes, with no gradient.

    Args:
        bboxes1: (m, 5) as (cx, cy, w, h, angle in radians).
        bboxes2: (n, 5).
        mode: "iou" divides the intersection by the union, and "iof" by the first box's area.
        aligned: whether to pair only boxes of the same index. m must then equal n.
        clockwise: whether a positive angle turns clockwise when y points down.

    Returns:
        (m, n), or (m,) if aligned, in the dtype of `bboxes1`. A box with no area gives 0.

    Example:
        >>> import torch
        >>> across, down = torch.tensor([[[0, 0, 4, 1, 0]], [[0, 0, 4, 1, torch.pi / 2]]])
        >>> box_iou_rotated(across, down, "iof")
        tensor([[0.2500]])
    """
    pairs = _boxes.with_columns(bboxes1, 5), _boxes.with_columns(bboxes2, 5)
    return _operator(*pairs, mode, aligned, clockwise)
