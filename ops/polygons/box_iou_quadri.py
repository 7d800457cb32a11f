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
    """`box_iou_rotated` for quadrilaterals (m, 8) and (n, 8), listed either way round, concave too.

    Example:
        >>> import torch
        >>> square = torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]])
        >>> box_iou_quadri(square, torch.tensor([[0, 0, 2, 0, 0.5, 0.5, 0, 2]]))
        tensor([[0.2500]])
    """
    return _operator(
        _boxes.with_columns(bboxes1, 8), _boxes.with_columns(bboxes2, 8), mode, aligned
    )
