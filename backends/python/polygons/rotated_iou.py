"""The differentiable IoU of rotated 2-D and 3-D boxes in plain PyTorch.

A pair of boxes is a tensor (2, ..., 7), whose columns are x, y, dx, dy, the angle, z and dz. The
gradient is written out, since autograd's would not hold where edges coincide.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._fused import Fused
from cvops.backends.python.core._nan import nan_where
from cvops.backends.python.core._wide import Wide, cos_and_sin, wide
from cvops.backends.python.polygons import _geometry as g
from cvops.registry.tensors import common_dtype

_GAUSS_NODES = 0.5 - 12**-0.5, 0.5 + 12**-0.5


def _outlines(sides: Wide) -> Wide:
    """Returns the corners (..., 4, 2) of upright rectangles around the origin."""
    x, y = sides[..., 0] / 2, sides[..., 1] / 2
    return g.as_points(torch.stack([x, y, -x, y, -x, -y, x, -y], -1))


def _by_sides(by_corners: Wide) -> Wide:
    """Turns the gradient of `_outlines`' corners into that of the sides."""
    rising, falling = (by_corners[..., i, :] - by_corners[..., i + 2, :] for i in (0, 1))
    return torch.stack([rising[..., 0] - falling[..., 0], rising[..., 1] + falling[..., 1]], -1) / 2


class _Overlap:
    """Two boxes in the frame of the first. Volumes are in units of the height that they share."""

    def __init__(self, pair: Tensor) -> None:
        boxes = wide(pair)
        first, shift = boxes[0], boxes[1] - boxes[0]
        self.cos, self.sin = cos_and_sin(torch.stack([first[..., 4:5], shift[..., 4:5]]))
        self.centre = g.rotate(shift[..., None, :2], self.cos[0], -self.sin[0])
        self.sides, outlines = boxes[..., 2:4], _outlines(boxes[..., 2:4])
        self.arms = g.rotate(outlines[1], self.cos[1], self.sin[1])
        self.outlines = torch.stack([outlines[0], self.centre + self.arms])
        fixed = self.outlines.detach()
        self.area = g.shared_area(fixed[0], fixed[1])

        heights = boxes[..., 6]
        self.tops = heights[0] / 2, shift[..., 5] + heights[1] / 2
        self.bottoms = -self.tops[0], shift[..., 5] - heights[1] / 2
        depth = torch.minimum(*self.tops) - torch.maximum(*self.bottoms)
        self.areas = self.sides[..., 0] * self.sides[..., 1]
        self.exists = (self.area > 0) & (depth > 0) & (self.areas >= g.SMALLEST_AREA).all(0)
        self.depth = torch.where(self.exists, depth, 1)
        self.heights = heights / self.depth

    def union(self, area: Wide) -> Wide:
        return torch.where(self.exists, (self.areas * self.heights).sum(0) - area, 1)

    def iou(self) -> Wide:
        return torch.where(self.exists, self.area / self.union(self.area), 0).clamp(max=1)

    def gradient(self) -> Wide:
        """An edge on the other box's boundary counts as inside it only for the first box."""
        is_first = torch.arange(2, device=self.exists.device) == 0
        is_first = is_first.view(2, *[1] * (len(self.outlines.shape) - 1))
        corners = g.shared_area_gradient(self.outlines, self.outlines.flip(0), is_first)
        # The area is homogeneous in the corners, so Euler's theorem gives it derivatives.
        twin = g.dot(corners, self.outlines).sum(-1).sum(0) / 2
        area = self.area + (twin - twin.detach())
        per_union = 1 / self.union(area)
        iou = area * per_union
        by_area, by_volume = (1 + iou) * per_union, -iou * per_union

        corners = corners * by_area[..., None, None]
        by_centre = corners[1].sum(-2)[..., None, :]
        by_turn = g.cross(self.arms, corners[1]).sum(-1)[..., None]
        by_shift = g.rotate(by_centre, self.cos[0], self.sin[0])[..., 0, :]
        by_angle = torch.stack([-by_turn - g.cross(self.centre, by_centre), by_turn])
        own_frames = torch.stack([corners[0], g.rotate(corners[1], self.cos[1], -self.sin[1])])
        by_sides = (
            _by_sides(own_frames) + self.sides.flip(-1) * (by_volume * self.heights)[..., None]
        )

        # These say how much the first box decides the shared top and bottom. A tie gives a half.
        top, bottom = (
            (1 + (a < b).float() - (a > b).float()) / 2 for a, b in (self.tops, self.bottoms[::-1])
        )
        by_depth = iou * (1 + iou) / self.depth
        shares = torch.stack([top + bottom, 2 - top - bottom]) / 2
        by_height = by_depth * shares + by_volume * self.areas / self.depth
        by_z = by_depth * torch.stack([top - bottom, bottom - top])
        parts = (
            torch.stack([-by_shift, by_shift]),
            by_sides,
            by_angle,
            torch.stack([by_z, by_height], -1),
        )
        return torch.where(self.exists[..., None], torch.cat(parts, -1), 0)


def _value(pair: Tensor) -> Tensor:
    return _Overlap(pair).iou().to(pair.dtype)


def _backward(grad: Tensor, needs: Sequence[bool], pair: Tensor) -> list[Tensor]:
    return [(_Overlap(pair).gradient() * grad[..., None]).to(pair.dtype)]


def _definition(pair: Tensor) -> Tensor:
    """Returns the IoU in a form that autograd differentiates correctly.

    To the detached IoU it adds the integral of the gradient from the detached boxes to the live
    ones, by Gauss quadrature. That term is zero, but from it autograd gets four derivatives.
    """
    start = pair.detach()
    step, value = pair - start, _value(start)
    nodes = torch.stack([start + node * step for node in _GAUSS_NODES], 1)
    # Lengths are scaled to about 1, or the gradient's own derivatives could overflow double words.
    longest = start[..., 2:4].abs().amax((0, -1))[..., None].clamp(min=2**-60)
    is_length = torch.arange(7, device=pair.device) < 4
    scales = torch.where(is_length, (-longest.log2().ceil()).exp2(), 1)
    slopes = _Overlap(nodes * scales).gradient().sum(1).to(pair.dtype) / 2
    return value + (torch.where(value[..., None] > 0, slopes * scales, 0) * step).sum((0, -1))


_of_pairs = Fused(_definition, _value, _backward)


def _iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    dtype = common_dtype(boxes1, boxes2)
    given = torch.stack([boxes1.to(dtype), boxes2.to(dtype)])
    # An unusable box has no size.
    rows = g.usable(given)[0]
    if rows.shape[3] == 5:
        columns = [rows, torch.zeros_like(rows[..., :1]), torch.ones_like(rows[..., :1])]
    else:
        columns = [rows[..., :2], rows[..., 3:5], rows[..., 6:], rows[..., 2:3], rows[..., 5:6]]
    nans = nan_where(~given.isfinite().all(3).all(0).expand(2, -1, -1), given).sum(0)
    return (_of_pairs(torch.cat(columns, 3)) + nans).to(boxes1.dtype).contiguous()


backend.register("diff_iou_rotated", _iou)
