"""The operators behind non-maximum suppression. A box suppresses only boxes of its own class."""

from __future__ import annotations

import math
from typing import Final

import torch
from torch import Tensor

from cvops.ops.boxes._boxes import check_boxes, check_offset
from cvops.registry import Operator, onnx
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, asserted, check_tensor
from cvops.registry.tensors import descending_argsort, unknown_size

SOFT_METHODS: Final = ("naive", "linear", "gaussian")
_CANDIDATES = "Tensor boxes, Tensor scores, Tensor? classes, float iou_threshold, SymInt max_num"


def by_score(scores: Tensor) -> Tensor:
    """Returns the indices in the order in which suppression visits them."""
    if not onnx.is_exporting():
        return descending_argsort(scores)
    # The exporters have no stable sort, but ONNX defines TopK to be one.
    return torch.where(scores.isnan(), -math.inf, scores).topk(scores.shape[0])[1]


def _check_number(name: str, value: float) -> None:
    if math.isnan(value):
        raise ValueError(f"{name} is nan; expected a number")


def check_candidates(boxes: Tensor, scores: Tensor, classes: Tensor | None, columns: int) -> None:
    count = check_boxes("boxes", boxes, columns)
    check_tensor("scores", scores, FLOAT_DTYPES, "n", count)
    if classes is not None:
        check_tensor("classes", classes, INTEGER_DTYPES, "n", count)


@asserted
def _check_upright(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    max_num: int,
    offset: int,
    score_threshold: float,
) -> None:
    check_candidates(boxes, scores, classes, 4)
    _check_number("iou_threshold", iou_threshold)
    _check_number("score_threshold", score_threshold)
    check_offset(offset)


@asserted
def _check_rotated(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    max_num: int,
    clockwise: bool,
) -> None:
    check_candidates(boxes, scores, classes, 5)
    _check_number("iou_threshold", iou_threshold)


@asserted
def _check_quadri(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, iou_threshold: float, max_num: int
) -> None:
    check_candidates(boxes, scores, classes, 8)
    _check_number("iou_threshold", iou_threshold)


@asserted
def _check_soft(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    iou_threshold: float,
    max_num: int,
    offset: int,
    sigma: float,
    min_score: float,
    method: str,
) -> None:
    check_candidates(boxes, scores, classes, 4)
    _check_number("iou_threshold", iou_threshold)
    _check_number("min_score", min_score)
    check_offset(offset)
    if method not in SOFT_METHODS:
        raise ValueError(f"method is {method!r}; expected 'naive', 'linear' or 'gaussian'")
    if method == "gaussian" and not sigma > 0:
        raise ValueError(f"sigma is {sigma}; expected a positive number")


@asserted
def _check_match(dets: Tensor, iou_threshold: float) -> None:
    check_boxes("dets", dets, 5)
    _check_number("iou_threshold", iou_threshold)


def _some_indices(*, boxes: Tensor) -> Tensor:
    return boxes.new_empty(unknown_size(), dtype=torch.int64)


def _indices_and_scores(*, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    indices = _some_indices(boxes=boxes)
    return indices, scores.new_empty(indices.shape)


# These three return the indices of the kept boxes.
upright = Operator(
    "nms",
    f"{_CANDIDATES}, int offset, float score_threshold",
    differentiable=(),
    check=_check_upright,
    output=_some_indices,
    sized_by_values=True,
)
rotated = Operator(
    "nms_rotated",
    f"{_CANDIDATES}, bool clockwise",
    differentiable=(),
    check=_check_rotated,
    output=_some_indices,
    sized_by_values=True,
)
quadri = Operator(
    "nms_quadri",
    _CANDIDATES,
    differentiable=(),
    check=_check_quadri,
    output=_some_indices,
    sized_by_values=True,
)
# This returns the kept boxes' indices, and their decayed scores.
soft = Operator(
    "soft_nms",
    f"{_CANDIDATES}, int offset, float sigma, float min_score, str method",
    differentiable=(),
    check=_check_soft,
    output=_indices_and_scores,
    sized_by_values=True,
    returns="(Tensor, Tensor)",
)
# This returns the boxes' indices by descending score, and for each of them the position in that
# order of the kept box that it matches.
match = Operator(
    "nms_match",
    "Tensor dets, float iou_threshold",
    differentiable=(),
    check=_check_match,
    output=lambda *, dets: tuple(
        dets.new_empty(dets.shape[0], dtype=torch.int64) for _ in range(2)
    ),
    returns="(Tensor, Tensor)",
)
