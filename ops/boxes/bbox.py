"""Overlaps of axis-aligned boxes."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from cvops.ops.boxes import _boxes
from cvops.registry import Operator
from cvops.registry.checks import asserted

__all__ = ["bbox_overlaps"]


@asserted
def _check(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> None:
    _boxes.check_pairs(bboxes1, bboxes2, mode, aligned, 4)
    _boxes.check_offset(offset)


_operator = Operator(
    "bbox_overlaps",
    "Tensor bboxes1, Tensor bboxes2, str mode, bool aligned, int offset",
    differentiable=(),
    check=_check,
    output=_boxes.overlaps_like,
)


def bbox_overlaps(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: Literal["iou", "iof"] = "iou",
    aligned: bool = False,
    offset: int = 0,
) -> Tensor:
    """Computes the IoU, or the IoF, of pairs of axis-aligned boxes. It has no gradient.

    Args:
        bboxes1: (m, 4) as (x1, y1, x2, y2).
        bboxes2: (n, 4).
        mode: "iou" divides the intersection by the union, and "iof" by the first box's area.
        aligned: whether to pair only boxes of the same index. m must then equal n.
        offset: 0 or 1, added to every width and height. The divisor is also at least this.

    Returns:
        (m, n), or (m,) if aligned, in the dtype of `bboxes1`. Boxes with no area give 0.

    Example:
        >>> import torch
        >>> bbox_overlaps(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[1.0, 0, 4, 2]]))
        tensor([[0.2500]])
    """
    pairs = _boxes.with_columns(bboxes1, 4), _boxes.with_columns(bboxes2, 4)
    return _operator(*pairs, mode, aligned, offset)
