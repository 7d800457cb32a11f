"""The polygon operators in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes.nms import greedy, visiting_order
from cvops.backends.python.points._search import chunks
from cvops.backends.python.polygons import _geometry as g


def _points(rows: Tensor) -> Tensor:
    return g.as_points(g.usable(rows)[0])


def _every_iou(a: Tensor, b: Tensor, of_union: bool = True) -> Tensor:
    parts = chunks(max(len(a), 1), 16 * a.shape[1] * len(b))
    return torch.cat([g.iou(a[part, None], b, of_union) for part in parts])


def _like(result: Tensor, input: Tensor) -> Tensor:
    return result.to(input.dtype).to(input.device).contiguous()


def _overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool) -> Tensor:
    return _like(
        (g.iou if aligned else _every_iou)(_points(bboxes1), _points(bboxes2), mode == "iou"),
        bboxes1,
    )


def _nms(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float, max_num: int
) -> Tensor:
    corners = _points(boxes)

    def suppresses(i: Tensor, j: Tensor) -> Tensor:
        return _every_iou(corners[i], corners[j]).float() > threshold

    classes = None if classes is None else classes.to(corners.device)
    return greedy(suppresses, visiting_order(scores).to(corners.device), classes, max_num).to(
        boxes.device
    )


def _convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    sets = _points(pointsets)
    return _like(
        _every_iou(g.gather_corners(sets, g.hull(sets - sets[:, :1])), _points(polygons)), pointsets
    )


def _convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    coordinates = torch.cat([pointsets.double(), polygons.double()], 1)
    points, nan_unless_finite = _points(coordinates), (coordinates * 0).sum(1)
    points = points - points[:, :1]
    hull_indices, joint_indices, other = (
        g.hull(points[:, :9]),
        g.hull(points),
        g.oriented(points[:, 9:]),
    )
    hull, joint_hull = (
        g.gather_corners(points, hull_indices),
        g.gather_corners(points, joint_indices),
    )
    area, other_area, enclosing = (
        g.signed_area(x)[:, None, None] for x in (hull, other, joint_hull)
    )
    shared = g.shared_area(hull, other)[:, None, None]
    union = area + other_area - shared
    is_flat = (area < g.SMALLEST_AREA) | (other_area < g.SMALLEST_AREA) | (union <= 0)
    per_union = torch.where(is_flat, 0, 1 / union)
    per_enclosing = torch.where(enclosing < g.SMALLEST_AREA, 0, 1 / enclosing)
    giou = shared * per_union - (enclosing - union) * per_enclosing
    by_union = per_enclosing - shared * per_union * per_union
    gradient = (
        g.shared_area_gradient(hull, other, True) * (per_union - by_union)
        + g.area_gradient(hull) * by_union
    )
    gradient = torch.cat([gradient, g.area_gradient(joint_hull) * -union * per_enclosing**2], 1)
    is_corner = (
        torch.cat([hull_indices, joint_indices], 1)[:, None]
        == torch.arange(9, device=hull_indices.device)[:, None]
    )
    gradient = (is_corner.double() @ gradient).flatten(1) + nan_unless_finite[:, None]
    return _like(giou.flatten() + nan_unless_finite, pointsets), _like(gradient, pointsets)


def _min_area_polygons(pointsets: Tensor) -> Tensor:
    rows = g.usable(pointsets)[0]
    origin = rows[:, None, :2]
    points = g.as_points(rows) - origin
    hull = g.gather_corners(points, g.hull(points))
    edges, least, best = (
        g.next_corners(hull) - hull,
        torch.full_like(rows[:, :1], torch.inf),
        rows[:, :8],
    )
    for i in range(9):
        x, y = edges[:, i, :1], edges[:, i, 1:]
        sign, exists = (
            torch.where((y < 0) | ((y == 0) & (x < 0)), -1, 1),
            (x != 0) | (y != 0) | (i == 0),
        )
        x, y = x * sign, y * sign
        x, y = torch.where(x > 0, x, torch.where(y > 0, y, 1)), torch.where(x > 0, y, -x)
        rotated, scale = g.rotate(points, x, -y), 1 / (x * x + y * y)
        low, high = rotated.amin(1), rotated.amax(1)
        area = (high - low)[:, :1] * (high - low)[:, 1:] * scale
        corners = [
            high[:, 0],
            low[:, 1],
            low[:, 0],
            low[:, 1],
            low[:, 0],
            high[:, 1],
            high[:, 0],
            high[:, 1],
        ]
        rectangle = (
            g.rotate(g.as_points(torch.stack(corners, 1)), x * scale, y * scale) + origin
        ).flatten(1)
        wins = exists & (area < least * (1 - 1e-6))
        least, best = torch.where(wins, area, least), torch.where(wins, rectangle, best)
    return _like(best, pointsets)


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    (xy, is_usable), corners, results = g.usable(points), _points(polygons), []
    for part in chunks(max(len(points), 1), 16 * len(polygons)):
        a = corners - xy[part, None, None]
        b = g.next_corners(a)
        orientation, is_above = g.cross(a, b), a[..., 1] < 0
        crossings = ((is_above != (b[..., 1] < 0)) & ((orientation > 0) == is_above)).sum(2)
        is_on_edge = ((orientation == 0) & (g.dot(a, b) <= 0)).any(2)
        results.append(((crossings == 1) | (crossings == 3)) & ~is_on_edge & is_usable[part, None])
    return torch.cat(results).float().to(points.device).contiguous()


backend.register("box_iou_quadri", _overlaps)
backend.register("nms_quadri", _nms)
backend.register("convex_iou", _convex_iou)
backend.register("convex_giou", _convex_giou)
backend.register("min_area_polygons", _min_area_polygons)
backend.register("points_in_polygons", _points_in_polygons)
