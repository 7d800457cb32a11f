"""Overlaps of the hulls of point sets (Guo et al., "Beyond Bounding-Box", 2021)."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.boxes._boxes import check_boxes
from cvops.registry import Operator

__all__ = ["convex_giou", "convex_iou"]


def _check(pointsets: Tensor, polygons: Tensor, is_paired: bool = False) -> None:
    count = check_boxes("pointsets", pointsets, 18, "N")
    check_boxes("polygons", polygons, 8, "N" if is_paired else "K", count if is_paired else None)


_iou = Operator(
    "convex_iou",
    "Tensor pointsets, Tensor polygons",
    differentiable=(),
    check=_check,
    output=lambda sets, polygons: sets.new_empty(sets.shape[0], polygons.shape[0]),
)
_giou = Operator(
    "convex_giou",
    "Tensor pointsets, Tensor polygons",
    differentiable=(),
    check=lambda sets, polygons: _check(sets, polygons, True),
    output=lambda sets, _: (sets.new_empty(sets.shape[0]), sets.new_empty(sets.shape)),
    returns="(Tensor, Tensor)",
)


def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    """Computes the IoU of point sets' convex hulls with quadrilaterals. It has no gradient.

    Args:
        pointsets: (N, 18), nine points as (x, y) in each row.
        polygons: (K, 8), four corners as (x, y) in each row.

    Returns:
        The IoUs (N, K).

    Example:
        >>> import torch
        >>> triangle = torch.tensor([[0.0, 0, 2, 0, 0, 2] * 3])
        >>> convex_iou(triangle, torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]))
        tensor([[0.5000]])
    """
    return _iou(pointsets, polygons)


def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the generalized IoU of each point set's convex hull with its own quadrilateral.

    The GIoU is the IoU minus the fraction of the two shapes' joint convex hull that neither covers.

    Args:
        pointsets: (N, 18), nine points as (x, y) in each row.
        polygons: (N, 8), four corners as (x, y) in each row.

    Returns:
        The GIoUs (N,), and their derivatives with respect to the points (N, 18). As in mmcv,
        autograd tracks neither, so a loss must apply the derivatives itself.

    Example:
        >>> import torch
        >>> triangle = torch.tensor([[0.0, 0, 2, 0, 0, 2] * 3])
        >>> convex_giou(triangle, torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]))[0]
        tensor([0.5000])
    """
    return _giou(pointsets, polygons)
