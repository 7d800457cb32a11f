"""The differentiable IoU of rotated 2-D and 3-D boxes in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._nan import nan_where
from cvops.backends.python.polygons import _geometry as g
from cvops.registry.tensors import common_dtype

_GAUSS_NODES = 0.5 - 12**-0.5, 0.5 + 12**-0.5


def _as_3d_boxes(boxes: Tensor) -> list[Tensor]:
    """Returns x, y, z, dx, dy, dz and the angle, each (B, N, 1). An unusable box has no size."""
    rows = g.usable(boxes)[0]
    columns = [rows[..., i : i + 1] for i in range(boxes.shape[2])]
    if len(columns) == 5:
        x, y, width, height, angle = columns
        return [x, y, torch.zeros_like(x), width, height, torch.ones_like(x), angle]
    return columns


def _outline(width: Tensor, height: Tensor) -> Tensor:
    return g.as_points(
        torch.cat([width, height, -width, height, -width, -height, width, -height], 2) / 2
    )


def _shared_area(a: Tensor, b: Tensor) -> Tensor:
    """Returns the intersection's area, in a form that autograd differentiates correctly.

    To the detached area it adds the integral of the analytic gradient from the detached corners to
    the live ones, by Gauss quadrature. That term is zero, but from it autograd gets the gradient
    that holds on coinciding edges, and the next three derivatives.
    """
    (start_a, start_b), area = (a.detach(), b.detach()), g.shared_area(a.detach(), b.detach())
    for node in _GAUSS_NODES:
        first, second = start_a + node * (a - start_a), start_b + node * (b - start_b)
        swept = g.dot(g.shared_area_gradient(first, second, True), a - start_a)
        swept = swept + g.dot(g.shared_area_gradient(second, first, False), b - start_b)
        area = area + swept.sum(2) / 2
    return area[..., None]


def _iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    (x, y, z, width, height, length, angle), other = _as_3d_boxes(boxes1), _as_3d_boxes(boxes2)
    centre = g.rotate(torch.stack([other[0] - x, other[1] - y], 3), angle.cos(), -angle.sin())
    relative_angle = other[6] - angle
    area = _shared_area(
        _outline(width, height),
        centre + g.rotate(_outline(other[3], other[4]), relative_angle.cos(), relative_angle.sin()),
    )
    top = torch.minimum(z + length / 2, other[2] + other[5] / 2)
    depth = top - torch.maximum(z - length / 2, other[2] - other[5] / 2)
    areas = width * height, other[3] * other[4]
    overlaps = (
        (area > 0) & (depth > 0) & (areas[0] >= g.SMALLEST_AREA) & (areas[1] >= g.SMALLEST_AREA)
    )
    union = torch.where(overlaps, areas[0] * length + areas[1] * other[5] - area * depth, 1)
    iou = torch.where(overlaps, area * depth / union, 0)
    iou = iou - (iou.detach() - 1).clamp(min=0)
    both = torch.cat([x.to(common_dtype(boxes1, boxes2)) for x in (boxes1, boxes2)], 2)
    result = iou[..., 0].to(boxes1.dtype).to(boxes1.device)
    result = result + nan_where(~both.isfinite().all(2), both).to(result.dtype)
    return result.clone(memory_format=torch.contiguous_format)


backend.register("diff_iou_rotated", _iou)
