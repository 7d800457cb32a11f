"""Overlap and suppression of 3-D boxes, by their rotated footprints."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from cvops.ops.boxes import _nms
from cvops.ops.boxes.box_iou_rotated import box_iou_rotated
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_tensor
from cvops.registry.tensors import widened

__all__ = [
    "boxes_iou3d",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "nms3d",
    "nms3d_normal",
    "nms_bev",
    "nms_normal_bev",
]


def _checked(name: str, boxes: Tensor, columns: int) -> Tensor:
    asserted(check_tensor)(name, boxes, FLOAT_DTYPES, f"n, {columns}", None, columns)
    return widened(boxes.detach())


def _as_float64(boxes: Tensor) -> Tensor:
    """Widens to float64, since float32 corners would lose the size of a distant box."""
    return boxes if boxes.device.type == "mps" else boxes.double()


def _footprints(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :2], boxes[:, 3:5], boxes[:, 6:]], 1)


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    iof = box_iou_rotated(_footprints(a), _footprints(b), "iof")
    return torch.where(iof > 0, iof * (a[:, 3] * a[:, 4])[:, None], 0)


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Computes the area that pairs of 3-D boxes share in the bird's-eye view, with no gradient.

    Args:
        boxes_a: (m, 7) as (x, y, z, dx, dy, dz, angle in radians). z and dz are ignored.
        boxes_b: (n, 7).

    Returns:
        The areas (m, n), in the dtype of `boxes_a`.

    Example:
        >>> a, b = torch.tensor([[[0.0, 0, 0, 4, 2, 1, 0]], [[2, 0, 9, 4, 2, 1, 0]]])
        >>> boxes_overlap_bev(a, b)
        tensor([[4.]])
    """
    a, b = _checked("boxes_a", boxes_a, 7), _checked("boxes_b", boxes_b, 7)
    return _shared_area(a, b).to(boxes_a.dtype)


def boxes_iou3d(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Computes the IoU of the volumes of pairs of 3-D boxes, with no gradient.

    Args:
        boxes_a: (m, 7) as (x, y, z, dx, dy, dz, angle in radians). Here z is the box's centre,
            whereas the `points_in_boxes` functions take its bottom.
        boxes_b: (n, 7).

    Returns:
        The IoUs (m, n), in the dtype of `boxes_a`.

    Example:
        >>> a, b = torch.tensor([[[0.0, 0, 0, 4, 2, 2, 0]], [[0, 0, 0.5, 4, 2, 1, 0]]])
        >>> boxes_iou3d(a, b)
        tensor([[0.5000]])
    """
    a, b = _checked("boxes_a", boxes_a, 7), _checked("boxes_b", boxes_b, 7)
    iof, a = box_iou_rotated(_footprints(a), _footprints(b), "iof"), a[:, None]
    # Volumes are in units of the first box's, and the shared height comes from the distance between
    # the centres, so that neither small nor distant boxes lose precision.
    depth = (a[..., 5] + b[:, 5]) / 2 - (a[..., 2] - b[:, 2]).abs()
    depth = torch.minimum(depth, torch.minimum(a[..., 5], b[:, 5]))
    shared = iof * (depth / a[..., 5])
    union = 1 + (b[:, 3:6] / a[..., 3:6]).prod(2) - shared
    return torch.where((shared > 0) & (depth > 0), shared / union, 0).to(boxes_a.dtype)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Non-maximum suppression of 3-D boxes, by the IoU of their rotated footprints.

    Args:
        boxes: (n, 7) as (x, y, z, dx, dy, dz, angle in radians). z and dz are ignored.
        scores: (n,).
        iou_threshold: an IoU strictly above this suppresses a box.

    Returns:
        The kept boxes' indices, by descending score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 0, 4, 1, 1, 0], [0, 0, 9, 4, 1, 1, 1.5]])
        >>> nms3d(boxes, torch.tensor([0.5, 0.9]), 0.5)
        tensor([1, 0])
    """
    return _nms.rotated(
        _footprints(_checked("boxes", boxes, 7)), scores, None, iou_threshold, -1, True
    )


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """`nms3d` with every angle taken as 0, so that the footprints are axis-aligned.

    Args:
        boxes: (n, 7) as (x, y, z, dx, dy, dz, angle). z, dz and the angle are ignored.
        scores: (n,).
        iou_threshold: an IoU strictly above this suppresses a box.

    Returns:
        The kept boxes' indices, by descending score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 0, 4, 1, 1, 0], [0, 0, 9, 4, 1, 1, 1.5]])
        >>> nms3d_normal(boxes, torch.tensor([0.5, 0.9]), 0.5)
        tensor([1])
    """
    boxes = _as_float64(_checked("boxes", boxes, 7))
    centres, halves = boxes[:, :2], boxes[:, 3:5] / 2
    corners = torch.cat([centres - halves, centres + halves], 1)
    return _nms.upright(corners, scores, None, iou_threshold, -1, 0, 0.0)


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=3)


def _centred(name: str, boxes: Tensor) -> Tensor:
    low, high, angles = _as_float64(_checked(name, boxes, 5)).split(2, 1)
    return torch.cat([(low + high) / 2, high - low, angles], 1)


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """Computes the IoU of rotated boxes given by corners. Deprecated: use `box_iou_rotated`.

    Args:
        boxes_a: (m, 5) as (x1, y1, x2, y2, angle in radians). The axis-aligned box is rotated about
            its centre.
        boxes_b: (n, 5).

    Returns:
        The IoUs (m, n), in the dtype of `boxes_a`.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 1, 0], [0, 0, 4, 1, torch.pi / 2]])
        >>> boxes_iou_bev(boxes[:1], boxes)
        tensor([[1.0000, 0.1429]])
    """
    _deprecated("boxes_iou_bev", "box_iou_rotated")
    overlaps = box_iou_rotated(_centred("boxes_a", boxes_a), _centred("boxes_b", boxes_b))
    return overlaps.to(boxes_a.dtype)


def nms_bev(
    boxes: Tensor,
    scores: Tensor,
    thresh: float,
    pre_max_size: int | None = None,
    post_max_size: int | None = None,
) -> Tensor:
    """Non-maximum suppression of rotated boxes given by corners. Deprecated: use `nms_rotated`.

    Args:
        boxes: (n, 5) as (x1, y1, x2, y2, angle in radians), as for `boxes_iou_bev`.
        scores: (n,).
        thresh: an IoU strictly above this suppresses a box.
        pre_max_size: if given, only this many of the best boxes take part.
        post_max_size: if given, at most this many are returned.

    Returns:
        The kept boxes' indices, by descending score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 1, 0], [0, 0, 4, 1, torch.pi / 2]])
        >>> nms_bev(boxes, torch.tensor([0.5, 0.9]), 0.5)
        tensor([1, 0])
    """
    _deprecated("nms_bev", "nms_rotated")
    boxes = _centred("boxes", boxes)
    _nms.check_candidates(boxes, scores, None, 5)
    best = _nms.by_score(scores)[:pre_max_size]
    return best[_nms.rotated(boxes[best], scores[best], None, thresh, -1, True)][:post_max_size]


def nms_normal_bev(boxes: Tensor, scores: Tensor, thresh: float) -> Tensor:
    """Non-maximum suppression that ignores the boxes' angles. Deprecated: use `nms`.

    Args:
        boxes: (n, 5) as (x1, y1, x2, y2, angle).
        scores: (n,).
        thresh: an IoU strictly above this suppresses a box.

    Returns:
        The kept boxes' indices, by descending score.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 4, 1, 0], [0, 0, 4, 1, torch.pi / 2]])
        >>> nms_normal_bev(boxes, torch.tensor([0.5, 0.9]), 0.5)
        tensor([1])
    """
    _deprecated("nms_normal_bev", "nms")
    return _nms.upright(_checked("boxes", boxes, 5)[:, :4], scores, None, thresh, -1, 0, 0.0)
