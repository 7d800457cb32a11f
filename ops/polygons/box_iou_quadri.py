"""Overlaps of quadrilaterals."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from cvops.ops.boxes import _boxes
from cvops.registry import Operator
from cvops.registry.checks import asserted

__all__ = ["box_iou_quadri"]

_operator = Operator(
    "box_iou_quadri",
    "Tensor bboxes1, Tensor bboxes2, str mode, bool aligned",
    differentiable=(),
    check=asserted(lambda a, b, mode, aligned: _boxes.check_pairs(a, b, mode, aligned, 8)),
    output=_boxes.overlaps_like,
)


def box_iou_quadri(
    bboxes1: Tensor, bboxes2: Tensor, mode: Literal["iou", "iof"] = "iou", aligned: bool = False
) -> Tensor:
    """Computes the IoU, or the IoF, of pairs of quadrilaterals. It has no gradient.

    Args:
        bboxes1: (m, 8), the four corners as (x, y), clockwise or anticlockwise. A quadrilateral may
            be concave.
        bboxes2: (n, 8).
        mode: "iou" divides the intersection by the union, and "iof" by the first shape's area.
        aligned: whether to pair only shapes of the same index. m must then equal n.

    Returns:
        (m, n), or (m,) if aligned, in the dtype of `bboxes1`.

    Example:
        >>> import torch
        >>> square = torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]])
        >>> box_iou_quadri(square, torch.tensor([[0, 0, 2, 0, 0.5, 0.5, 0, 2]]))
        tensor([[0.2500]])
    """
    return _operator(
        _boxes.with_columns(bboxes1, 8), _boxes.with_columns(bboxes2, 8), mode, aligned
    )
