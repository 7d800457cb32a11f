"""The IoU of rotated boxes as a loss (Zhou et al., "IoU Loss for 2D/3D Object Detection", 2019)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_tensor

__all__ = [
    "box2corners",
    "diff_iou_rotated_2d",
    "diff_iou_rotated_3d",
    "oriented_box_intersection_2d",
]


def _check(box1: Tensor, box2: Tensor) -> None:
    columns = 7 if box1.dim() == 3 and box1.shape[2] == 7 else 5
    shape = check_tensor("box1", box1, FLOAT_DTYPES, f"B, N, {columns}", None, None, columns)
    check_tensor("box2", box2, FLOAT_DTYPES, f"B, N, {columns}", *shape)


operator = Operator(
    "diff_iou_rotated",
    "Tensor box1, Tensor box2",
    differentiable=("box1", "box2"),
    check=_check,
    output=lambda box1, _: box1.new_empty(box1.shape[:2]),
)


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """Computes the IoU of corresponding rotated boxes, with gradients to both.

    Args:
        box1: (B, N, 5) as (cx, cy, w, h, angle in radians). A positive angle turns from +x toward
            +y.
        box2: (B, N, 5).

    Returns:
        The IoUs (B, N).

    Example:
        >>> small, large = torch.tensor([[[[0, 0, 2, 2, 0.7]]], [[[0, 0, 4, 4, 0]]]])
        >>> diff_iou_rotated_2d(small, large)
        tensor([[0.2500]])
    """
    check_tensor("box1", box1, FLOAT_DTYPES, "B, N, 5", None, None, 5)
    return operator(box1, box2)


def diff_iou_rotated_3d(box3d1: Tensor, box3d2: Tensor) -> Tensor:
    """Computes the IoU of corresponding 3-D boxes, with gradients to both.

    Args:
        box3d1: (B, N, 7) as (x, y, z of the centre, dx, dy, dz, angle in radians). The angle is
            about the z axis, from +x toward +y.
        box3d2: (B, N, 7).

    Returns:
        The IoUs of the volumes, (B, N).

    Example:
        >>> low, high = torch.tensor([[[[0.0, 0, 0, 2, 2, 3, 0]]], [[[0, 0, 1, 2, 2, 3, 0]]]])
        >>> diff_iou_rotated_3d(low, high)
        tensor([[0.5000]])
    """
    check_tensor("box3d1", box3d1, FLOAT_DTYPES, "B, N, 7", None, None, 7)
    return operator(box3d1, box3d2)


def box2corners(box: Tensor) -> Tensor:
    """Returns the corners (B, N, 4, 2) of boxes (B, N, 5), from (w/2, h/2) in the box's frame."""
    x, y, width, height, angle = box.split(1, -1)
    u, v = (
        torch.cat([width, -width, -width, width], -1) / 2,
        torch.cat([height, height, -height, -height], -1) / 2,
    )
    return torch.stack(
        [x + (u * angle.cos() - v * angle.sin()), y + (u * angle.sin() + v * angle.cos())], -1
    )


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _candidates(a: Tensor, b: Tensor, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns all corners and edge crossings (B, N, 24, 2), and which lie in both shapes."""
    edges_a, edges_b = a.roll(-1, 2) - a, b.roll(-1, 2) - b
    determinant = _cross(edges_a[:, :, :, None], edges_b[:, :, None])
    along = _cross(b[:, :, None] - a[:, :, :, None], edges_b[:, :, None]) / torch.where(
        determinant == 0, 1, determinant
    )
    crossings = a[:, :, :, None] + along.clamp(0, 1)[..., None] * edges_a[:, :, :, None]
    points, is_inside = torch.cat([a, b, crossings.flatten(2, 3)], 2), []
    for corners, edges in (a, edges_a), (b, edges_b):
        sides = _cross(edges[:, :, None], points[:, :, :, None] - corners[:, :, None])
        is_inside.append((sides >= -tolerance).all(3) | (sides <= tolerance).all(3))
    return points, is_inside[0] & is_inside[1]


def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    """Intersects corresponding convex quadrilaterals.

    Args:
        corners1: (B, N, 4, 2), as from `box2corners`.
        corners2: (B, N, 4, 2).

    Returns:
        The intersection's area (B, N), and its outline (B, N, 9, 2). The outline lists the vertices
        by ascending angle about their mean, then the first vertex again, and then zeros.
    """
    if corners1.device.type == "mps":  # It has no float64.
        area, outline = oriented_box_intersection_2d(corners1.cpu(), corners2.cpu())
        return area.to(corners1.device), outline.to(corners1.device)
    origin = corners1[:, :, :1].detach().double()
    a, b = corners1 - origin, corners2 - origin
    tolerance = 1e-12 * torch.cat([a, b], 2).detach().square().amax((2, 3), keepdim=True)
    points, is_kept = _candidates(a, b, tolerance)
    is_same = (points[:, :, :, None] - points[:, :, None]).square().sum(4) <= tolerance
    is_kept = is_kept & ~(is_same & is_kept[:, :, None]).tril(-1).any(3)
    count = is_kept.sum(2, keepdim=True)
    offsets = points - (points * is_kept[..., None]).sum(2, keepdim=True) / count[..., None].clamp(
        min=1
    )
    angles = torch.where(
        is_kept, offsets[..., 1].atan2(offsets[..., 0]) % (2 * torch.pi), torch.inf
    )
    order, slots = angles.argsort(2)[..., :9], torch.arange(9, device=count.device)
    outline = points.take_along_dim(torch.where(slots < count, order, order[..., :1])[..., None], 2)
    area = _cross(outline, outline.roll(-1, 2)).sum(2).abs() / 2
    area = area + ((a + b) * 0).sum((2, 3))  # NaN for corners that are not finite
    outline = torch.where(((slots <= count) & (count > 0))[..., None], outline + origin, 0)
    return area.to(corners1.dtype), outline.to(corners1.dtype)
