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
    """The IoU (N, K) of the hull of each nine points (N, 18) with each quadrilateral (K, 8).

    Example:
        >>> import torch
        >>> triangle = torch.tensor([[0.0, 0, 2, 0, 0, 2] * 3])
        >>> convex_iou(triangle, torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]))
        tensor([[0.5000]])
    """
    return _iou(pointsets, polygons)


def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    """Row by row, the IoU less the share of both shapes' hull that neither covers.

    Returns:
        That (N,), and as a plain tensor its derivative by the points, (N, 18).

    Example:
        >>> import torch
        >>> triangle = torch.tensor([[0.0, 0, 2, 0, 0, 2] * 3])
        >>> convex_giou(triangle, torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]))[0]
        tensor([0.5000])
    """
    return _giou(pointsets, polygons)
