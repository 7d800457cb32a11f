from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes.nms import greedy, visiting_order
from cvops.backends.python.points._search import pieces
from cvops.backends.python.polygons import _geometry as g


def _points(rows: Tensor) -> Tensor:
    return g.as_points(g.usable(rows)[0])


def _every_iou(a: Tensor, b: Tensor, of_union: bool = True) -> Tensor:
    parts = pieces(max(len(a), 1), 16 * a.shape[1] * len(b))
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

    def removes(i: Tensor, j: Tensor) -> Tensor:
        return _every_iou(corners[i], corners[j]).float() > threshold

    classes = None if classes is None else classes.to(corners.device)
    return greedy(removes, visiting_order(scores).to(corners.device), classes, max_num).to(
        boxes.device
    )


def _convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    sets = _points(pointsets)
    return _like(_every_iou(g.at(sets, g.hull(sets - sets[:, :1])), _points(polygons)), pointsets)


def _convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    numbers = torch.cat([pointsets.double(), polygons.double()], 1)
    points, nan_unless_finite = _points(numbers), (numbers * 0).sum(1)
    points = points - points[:, :1]
    own, all_numbers, other = g.hull(points[:, :9]), g.hull(points), g.positive(points[:, 9:])
    hull, around = g.at(points, own), g.at(points, all_numbers)
    area, other_area, enclosing = (g.signed_area(x)[:, None, None] for x in (hull, other, around))
    shared = g.shared_area(hull, other)[:, None, None]
    united = area + other_area - shared
    is_flat = (area < g.SMALLEST_AREA) | (other_area < g.SMALLEST_AREA) | (united <= 0)
    per_union = torch.where(is_flat, 0, 1 / united)
    per_enclosing = torch.where(enclosing < g.SMALLEST_AREA, 0, 1 / enclosing)
    giou = shared * per_union - (enclosing - united) * per_enclosing
    by_union = per_enclosing - shared * per_union * per_union
    slopes = (
        g.shared_area_gradient(hull, other, True) * (per_union - by_union)
        + g.area_gradient(hull) * by_union
    )
    slopes = torch.cat([slopes, g.area_gradient(around) * -united * per_enclosing**2], 1)
    is_corner = (
        torch.cat([own, all_numbers], 1)[:, None] == torch.arange(9, device=own.device)[:, None]
    )
    slopes = (is_corner.double() @ slopes).flatten(1) + nan_unless_finite[:, None]
    return _like(giou.flatten() + nan_unless_finite, pointsets), _like(slopes, pointsets)


def _min_area_polygons(pointsets: Tensor) -> Tensor:
    rows = g.usable(pointsets)[0]
    origin = rows[:, None, :2]
    points = g.as_points(rows) - origin
    hull = g.at(points, g.hull(points))
    edges, least, best = (
        g.following(hull) - hull,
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
        turned, scale = g.turned(points, x, -y), 1 / (x * x + y * y)
        low, high = turned.amin(1), turned.amax(1)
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
            g.turned(g.as_points(torch.stack(corners, 1)), x * scale, y * scale) + origin
        ).flatten(1)
        wins = exists & (area < least * (1 - 1e-6))
        least, best = torch.where(wins, area, least), torch.where(wins, rectangle, best)
    return _like(best, pointsets)


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    (places, is_usable), corners, results = g.usable(points), _points(polygons), []
    for part in pieces(max(len(points), 1), 16 * len(polygons)):
        a = corners - places[part, None, None]
        b = g.following(a)
        turn, is_above = g.cross(a, b), a[..., 1] < 0
        crossings = ((is_above != (b[..., 1] < 0)) & ((turn > 0) == is_above)).sum(2)
        is_on_edge = ((turn == 0) & (g.dot(a, b) <= 0)).any(2)
        results.append(((crossings == 1) | (crossings == 3)) & ~is_on_edge & is_usable[part, None])
    return torch.cat(results).float().to(points.device).contiguous()


backend.register("box_iou_quadri", _overlaps)
backend.register("nms_quadri", _nms)
backend.register("convex_iou", _convex_iou)
backend.register("convex_giou", _convex_giou)
backend.register("min_area_polygons", _min_area_polygons)
backend.register("points_in_polygons", _points_in_polygons)
