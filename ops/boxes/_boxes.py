"""The checks that overlaps and suppression share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.registry.checks import FLOAT_DTYPES, check_tensor


def check_boxes(name: str, boxes: Tensor, columns: int, rows: str = "n", count: Any = None) -> Any:
    """Checks that `boxes` is a float matrix with so many columns, and returns its row count."""
    return check_tensor(name, boxes, FLOAT_DTYPES, f"{rows}, {columns}", count, columns)[0]


def check_offset(offset: int) -> None:
    if offset not in (0, 1):
        raise ValueError(f"offset is {offset}; expected 0 or 1")


def check_pairs(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, columns: int) -> None:
    count = check_boxes("bboxes1", bboxes1, columns, "m")
    check_boxes("bboxes2", bboxes2, columns, "n", count if aligned else None)
    if mode not in ("iou", "iof"):
        raise ValueError(f"mode is {mode!r}; expected 'iou' or 'iof'")


def overlaps_like(*, bboxes1: Tensor, bboxes2: Tensor, aligned: bool) -> Tensor:
    return bboxes1.new_empty(bboxes1.shape[:1] + (() if aligned else bboxes2.shape[:1]))


def with_columns(boxes: Tensor, columns: int) -> Tensor:
    """Reads `torch.tensor([])`, which has one axis, as an empty set of boxes."""
    is_bare = isinstance(boxes, Tensor) and boxes.dim() == 1 and boxes.shape[0] == 0
    return boxes.view(0, columns) if is_bare else boxes
