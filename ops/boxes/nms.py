"""Non-maximum suppression. Among equal scores the lower index comes first. NaN comes last."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from cvops.ops.boxes import _nms
from cvops.ops.boxes._boxes import with_columns
from cvops.ops.core._arguments import joined, old_keywords, renamed
from cvops.ops.core._torchvision_form import points_to_torchvision

__all__ = [
    "NMSop",
    "SoftNMSop",
    "batched_nms",
    "nms",
    "nms_match",
    "nms_quadri",
    "nms_rotated",
    "soft_nms",
]

Array = Tensor | np.ndarray
Detections = tuple[Tensor, Tensor]

_NEW_NAMES = {"iou_thr": "iou_threshold"}
_accepts_iou_thr = old_keywords(**_NEW_NAMES)


def _as_tensor(array: Array) -> Tensor:
    # The array is copied, since torch takes neither read-only arrays nor negative strides.
    return torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array


def _as_given(given: Array, *results: Tensor) -> Any:
    return tuple(x.numpy(force=True) for x in results) if isinstance(given, np.ndarray) else results


def _detections(boxes: Tensor, scores: Tensor, kept: Tensor) -> Detections:
    return joined([boxes, scores[:, None]], 1).index_select(0, kept), kept


def _upright(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    max_num: int,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
) -> Detections:
    options = float(iou_threshold), max_num, offset, float(score_threshold)
    return _detections(boxes, scores, _nms.upright(boxes, scores, classes, *options))


def _soft(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    max_num: int,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: Literal["naive", "linear", "gaussian"] = "linear",
    offset: int = 0,
) -> Detections:
    host_boxes, host_classes = boxes.cpu(), None if classes is None else classes.cpu()
    options = float(iou_threshold), max_num, offset, float(sigma), float(min_score), method
    kept, decayed = _nms.soft(host_boxes, scores.cpu(), host_classes, *options)
    detections = joined([host_boxes.detach()[kept], decayed[:, None]], 1)
    return detections.to(boxes.device), kept.to(boxes.device)


def _with_labels(boxes: Tensor, classes: Tensor | None, labels: Tensor | None) -> Tensor | None:
    """Returns the classes, from `labels` if given. As in mmcv, those may have any dtype."""
    if labels is None:
        return classes
    if classes is not None:
        raise ValueError("batched_nms: got both idxs and labels in nms_cfg; expected idxs alone")
    return labels.to(boxes.device, torch.int64)


def _quadri(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    max_num: int,
    iou_threshold: float,
    labels: Tensor | None = None,
) -> Detections:
    classes = _with_labels(boxes, classes, labels)
    return _detections(
        boxes, scores, _nms.quadri(boxes, scores, classes, float(iou_threshold), max_num)
    )


def _rotated(
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    max_num: int,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> Detections:
    classes = _with_labels(boxes, classes, labels)
    kept = _nms.rotated(boxes, scores, classes, float(iou_threshold), max_num, clockwise)
    return _detections(boxes, scores, kept)


@_accepts_iou_thr
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    offset: int = 0,
    score_threshold: float = 0,
    max_num: int = -1,
) -> tuple[Any, Any]:
    """Visits boxes by descending score, and keeps each unless a kept one overlaps it too much.

    Args:
        boxes: (n, 4) as (x1, y1, x2, y2). A NumPy array gives NumPy results.
        scores: (n,).
        iou_threshold: an IoU strictly above this suppresses a box.
        offset: 0 or 1, added to every width and height.
        score_threshold: if positive, only scores strictly above it take part.
        max_num: if positive, the work stops when this many are kept.

    Returns:
        The kept boxes with their scores, (k, 5), which carry gradients, and their indices (k,).
        `cvops.compat.torchvision.nms` returns the indices alone, as torchvision does.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [9, 9, 10, 10]])
        >>> nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5)[1]
        tensor([1, 2])
    """
    tensors = with_columns(_as_tensor(boxes), 4), _as_tensor(scores)
    return _as_given(
        boxes, *_upright(*tensors, None, max_num, iou_threshold, offset, score_threshold)
    )


@_accepts_iou_thr
def soft_nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: Literal["naive", "linear", "gaussian"] = "linear",
    offset: int = 0,
) -> tuple[Any, Any]:
    """Keeps the best box, lowers the others' scores by their IoU u with it, and repeats.

    This is Soft-NMS. It is sequential, so it runs on the CPU and copies its results back.

    Args:
        boxes: (n, 4) as (x1, y1, x2, y2). A NumPy array gives NumPy results.
        scores: (n,).
        iou_threshold: if u is at least this, "naive" multiplies a score by 0 and "linear" by 1 - u.
        sigma: "gaussian" multiplies every score by exp(-u * u / sigma).
        min_score: a box whose score is or falls strictly below this is dropped.
        method: "naive", "linear" or "gaussian".
        offset: 0 or 1, added to every width and height.

    Returns:
        The kept boxes with their lowered scores, (k, 5), without gradients, and their indices (k,).

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3]])
        >>> soft_nms(boxes, torch.tensor([1, 0.8]))[0][:, 4]
        tensor([1.0000, 0.2000])
    """
    tensors = with_columns(_as_tensor(boxes), 4), _as_tensor(scores)
    results = _soft(*tensors, None, -1, iou_threshold, sigma, min_score, method, offset)
    return _as_given(boxes, *results)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> Detections:
    """Non-maximum suppression of rotated boxes, by the IoU of `box_iou_rotated`.

    Args:
        dets: (n, 5) as (cx, cy, w, h, angle in radians).
        scores: (n,).
        iou_threshold: an IoU strictly above this suppresses a box. It is compared in float32.
        labels: (n,) classes, as whole numbers. A box suppresses only boxes of its own class.
        clockwise: whether a positive angle turns clockwise when y points down.

    Returns:
        The kept boxes with their scores, (k, 6), which carry gradients, and their indices (k,).

    Example:
        >>> boxes = torch.tensor([[0, 0, 8, 1, 0], [0, 0, 8, 1, 0.05], [0, 0, 8, 1, 1]])
        >>> nms_rotated(boxes, torch.tensor([0.9, 0.8, 0.7]), 0.5)[1]
        tensor([0, 2])
    """
    return _rotated(with_columns(dets, 5), scores, None, -1, iou_threshold, labels, clockwise)


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> Detections:
    """Non-maximum suppression of quadrilaterals, by the IoU of `box_iou_quadri`.

    Args:
        dets: (n, 8), the four corners as (x, y) in order around the shape.
        scores: (n,).
        iou_threshold: an IoU strictly above this suppresses a box. It is compared in float32.
        labels: (n,) classes, as whole numbers. A box suppresses only boxes of its own class.

    Returns:
        The kept boxes with their scores, (k, 9), which carry gradients, and their indices (k,).

    Example:
        >>> dets = torch.tensor([[0.0, 0, 4, 0, 4, 4, 0, 4], [0, 0, 4, 0, 3, 3, 0, 4]])
        >>> nms_quadri(dets, torch.tensor([0.5, 0.9]), 0.5)[1]
        tensor([1])
    """
    return _quadri(with_columns(dets, 8), scores, None, -1, iou_threshold, labels)


def nms_match(dets: Array, iou_threshold: float) -> list[Any]:
    """Runs non-maximum suppression, and groups each kept box with the boxes that it suppressed.

    Unlike in `nms`, an IoU equal to the threshold suppresses too. It runs on the CPU, and copies
    its results back to the boxes' device.

    Args:
        dets: (n, 5) as (x1, y1, x2, y2, score). A NumPy array gives NumPy results.
        iou_threshold: the least IoU of a match.

    Returns:
        One tensor of indices for each kept box: the box itself, and then those that it suppressed.
        The groups, and the boxes within each, are in order of descending score.

    Example:
        >>> dets = torch.tensor([[0, 0, 4, 4, 0.5], [0, 0, 4, 8, 0.9], [9, 9, 10, 10, 0.1]])
        >>> nms_match(dets, 0.5)
        [tensor([1, 0]), tensor([2])]
    """
    tensor = with_columns(_as_tensor(dets), 5)
    order, keepers = _nms.match(tensor.cpu(), float(iou_threshold))
    keepers, by_keeper = keepers.sort(stable=True)
    sizes = keepers.unique_consecutive(return_counts=True)[1].tolist()
    return list(_as_given(dets, *order[by_keeper].to(tensor.device).split(sizes))) if sizes else []


class NMSop:
    """mmcv's `NMSop.apply(...)`, which returns only the indices of `nms`."""

    @staticmethod
    def apply(
        bboxes: Tensor,
        scores: Tensor,
        iou_threshold: float,
        offset: int,
        score_threshold: float,
        max_num: int,
    ) -> Tensor:
        options = float(iou_threshold), max_num, offset, float(score_threshold)
        return _nms.upright(with_columns(bboxes, 4), scores, None, *options)


class SoftNMSop:
    """mmcv's `SoftNMSop.apply(...)`, which is `soft_nms` with its results on the CPU.

    `method` is 0 for "naive", 1 for "linear" or 2 for "gaussian". The detections have as many rows
    as there are boxes, and those after the kept ones are zeros.
    """

    @staticmethod
    def apply(
        boxes: Tensor,
        scores: Tensor,
        iou_threshold: float,
        sigma: float,
        min_score: float,
        method: int,
        offset: int,
    ) -> Detections:
        if method not in range(len(_nms.SOFT_METHODS)):
            raise ValueError(f"soft_nms: method is {method!r}; expected 0, 1 or 2")
        options = iou_threshold, sigma, min_score
        detections, kept = soft_nms(
            boxes.cpu(), scores.cpu(), *options, _nms.SOFT_METHODS[method], offset
        )
        return torch.nn.functional.pad(detections, (0, 0, 0, len(boxes) - len(kept))), kept


_BY_NAME: dict[str, Callable[..., Detections]] = {
    "nms": _upright,
    "soft_nms": _soft,
    "nms_rotated": _rotated,
    "nms_quadri": _quadri,
}


def _is_torchvisions(
    boxes: Any = None,
    scores: Any = None,
    idxs: Any = None,
    nms_cfg: Any = None,
    /,
    *_: Any,
    **keywords: Any,
) -> bool:
    """Detects a call in torchvision's form, which has a threshold in place of `nms_cfg`."""
    return "iou_threshold" in keywords or isinstance(nms_cfg, (int, float))


@points_to_torchvision(_is_torchvisions)
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    nms_cfg: Mapping[str, Any] | None,
    class_agnostic: bool = False,
) -> Detections:
    """Non-maximum suppression within each class, in one kernel call for all classes.

    `nms_cfg` may have these keys. Any others are passed to the chosen function as keywords, such as
    `iou_threshold`.

    - `type`: "nms" (the default), "soft_nms", "nms_rotated" or "nms_quadri". It may also be a
      function like those, which is then called once per class.
    - `max_num`: the most boxes to keep, over all classes.
    - `class_agnostic`: overrides the argument of that name.
    - `split_thr`: mmcv's bound on memory, which is ignored.

    Args:
        boxes: (n, 4), or (n, 5) if rotated, or (n, 8) for quadrilaterals.
        scores: (n,).
        idxs: (n,) classes, as whole numbers of any dtype.
        nms_cfg: the options above. With None, the boxes are only sorted by score.
        class_agnostic: whether all boxes count as one class.

    Returns:
        The kept boxes by descending score, with their final scores as a last column, and their
        indices.

    Example:
        >>> boxes, scores = torch.tensor([[0.0, 0, 4, 4]] * 3), torch.tensor([0.7, 0.8, 0.9])
        >>> batched_nms(boxes, scores, torch.tensor([0, 1, 1]), {"iou_threshold": 0.5})[1]
        tensor([2, 0])
    """
    if nms_cfg is None:
        _check_batch(boxes, scores, None)
        return _detections(boxes, scores, _nms.by_score(scores))
    options = dict(nms_cfg)
    options.pop("split_thr", None)
    classes = (
        None
        if options.pop("class_agnostic", class_agnostic)
        else idxs.to(boxes.device, torch.int64)
    )
    kind, max_num = options.pop("type", "nms"), options.pop("max_num", -1)
    if kind is nms or kind is soft_nms or kind is nms_rotated or kind is nms_quadri:
        kind = kind.__name__
    if callable(kind):
        _check_batch(boxes, scores, classes)
        return _class_by_class(lambda *x: kind(*x, **options), boxes, scores, classes, max_num)
    if kind not in _BY_NAME:
        raise ValueError(
            f"batched_nms: type is {kind!r}; expected {', '.join(_BY_NAME)} or a function"
        )
    boxes = with_columns(boxes, {"nms_rotated": 5, "nms_quadri": 8}.get(kind, 4))
    renamed("batched_nms", options, _NEW_NAMES)
    if kind != "soft_nms" and "iou_threshold" not in options:
        raise ValueError(f"batched_nms: nms_cfg is {nms_cfg}; expected an iou_threshold")
    return _BY_NAME[kind](boxes, scores, classes, max_num, **options)


def _check_batch(boxes: Tensor, scores: Tensor, classes: Tensor | None) -> None:
    try:
        _nms.check_candidates(boxes, scores, classes, boxes.shape[-1])
    except ValueError as error:
        raise ValueError(f"batched_nms: {error}") from None


def _class_by_class(
    suppress: Callable[..., Detections],
    boxes: Tensor,
    scores: Tensor,
    classes: Tensor | None,
    max_num: int,
) -> Detections:
    all_indices = torch.arange(len(boxes), device=boxes.device)
    if len(boxes) == 0:
        return _detections(boxes, scores, all_indices)
    final, survives = scores.clone(), torch.zeros_like(all_indices, dtype=torch.bool)
    for members in (
        [all_indices] if classes is None else (all_indices[classes == c] for c in classes.unique())
    ):
        detections, kept = suppress(boxes[members], scores[members])
        final[members[kept]], survives[members[kept]] = detections[:, -1].to(final.dtype), True
    order = _nms.by_score(final)
    return _detections(boxes, final, order[survives[order]][: max_num if max_num > 0 else None])
