"""The polygon operators in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.boxes._boxes import aligned_pairs, touching_pairs
from cvops.backends.python.boxes.nms import greedy, visiting_order
from cvops.backends.python.core._wide import Wide, wide
from cvops.backends.python.points._search import chunks
from cvops.backends.python.polygons import _geometry as g
from cvops.registry.tensors import common_dtype

# A pair of edges takes about as much memory as this many pairs of points.
_EDGES_COST = 8


def _points(rows: Tensor) -> Wide:
    return g.as_points(wide(g.usable(rows)[0]))


def _bounds(polygons: Wide) -> Tensor:
    """Rounding keeps the order of numbers, so bounds that touch still do in float32."""
    corners = polygons.float()
    return torch.cat([corners.amin(1), corners.amax(1)], 1)


def _ious(a: Wide, b: Wide, dtype: torch.dtype, of_union: bool, aligned: bool = False) -> Tensor:
    def of_pairs(a: Wide, b: Wide) -> Tensor:
        return g.iou(a, b, of_union).to(dtype)

    cost = _EDGES_COST * a.shape[1] * b.shape[1]
    if aligned:
        return aligned_pairs(of_pairs, cost, a, b)
    return touching_pairs(of_pairs, cost, a, b, _bounds(a), _bounds(b))


def _overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool) -> Tensor:
    return _ious(_points(bboxes1), _points(bboxes2), bboxes1.dtype, mode == "iou", aligned)


def _nms(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, threshold: float, max_num: int
) -> Tensor:
    corners = _points(boxes)

    def suppresses(i: Tensor, j: Tensor) -> Tensor:
        return _ious(corners[i], corners[j], torch.float32, of_union=True) > threshold

    return greedy(suppresses, visiting_order(scores), classes, max_num)


def _convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    sets = _points(pointsets)
    hulls = g.gather_corners(sets, g.hull(sets - sets[:, :1]))
    return _ious(hulls, _points(polygons), pointsets.dtype, of_union=True)


def _convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    dtype, count = common_dtype(pointsets, polygons), len(pointsets)
    coordinates = torch.cat([pointsets.to(dtype), polygons.to(dtype)], 1)
    points, nan_unless_finite = _points(coordinates), (coordinates * 0).sum(1, keepdim=True)
    points = points - points[:, :1]
    # One call finds both hulls. The set is padded with its last point, which changes no hull.
    padded = torch.cat([points[:, :9], points[:, 8:9].expand(-1, 4, -1)], 1)
    indices = g.hull(torch.cat([padded, points]))
    hull_indices, joint_indices = indices[:count, :9], indices[count:]
    hull, joint_hull = (g.gather_corners(points, x) for x in (hull_indices, joint_indices))
    other, other_area = g.oriented(points[:, 9:])
    area, enclosing = g.signed_area(hull), g.signed_area(joint_hull)
    shared = g.shared_area(hull, other)
    union = area + other_area - shared
    is_flat = (area < g.SMALLEST_AREA) | (other_area < g.SMALLEST_AREA) | (union <= 0)
    per_union = torch.where(is_flat, 0, 1 / union)
    per_enclosing = torch.where(enclosing < g.SMALLEST_AREA, 0, 1 / enclosing)
    giou = shared * per_union - (enclosing - union) * per_enclosing

    by_union = per_enclosing - shared * per_union * per_union
    by_shared, by_enclosing = per_union - by_union, -union * per_enclosing * per_enclosing
    of_hull = (
        g.shared_area_gradient(hull, other, True) * by_shared[:, None, None]
        + g.area_gradient(hull) * by_union[:, None, None]
    )
    by_corner = torch.cat([of_hull, g.area_gradient(joint_hull) * by_enclosing[:, None, None]], 1)
    corners = torch.cat([hull_indices, joint_indices], 1)[:, None, :, None]
    is_point = corners == torch.arange(9, device=corners.device)[:, None, None]
    gradient = torch.where(is_point, by_corner[:, None], 0).sum(2).flatten(1)
    results = giou.to(dtype) + nan_unless_finite[:, 0], gradient.to(dtype) + nan_unless_finite
    return results[0].to(pointsets.dtype), results[1].to(pointsets.dtype).contiguous()


def _least_rectangles(sets: Wide) -> Wide:
    """Lays a rectangle along each edge of the hull, and takes the first that is about the least."""
    origin = sets[:, :1]
    points = sets - origin
    hull = g.gather_corners(points, g.hull(points))
    edges = g.next_corners(hull) - hull
    x, y = edges[..., :1], edges[..., 1:]
    exists = ((x != 0) | (y != 0))[..., 0] | (torch.arange(9, device=x.device) == 0)
    # Each direction is turned by right angles into the first quadrant.
    is_down = (y < 0) | ((y == 0) & (x < 0))
    x, y = torch.where(is_down, -x, x), torch.where(is_down, -y, y)
    x, y = torch.where(x > 0, x, torch.where(y > 0, y, 1)), torch.where(x > 0, y, -x)
    rotated, scale = g.rotate(points[:, None], x, -y), 1 / (x * x + y * y)
    low, high = rotated.amin(2), rotated.amax(2)
    sides = high - low
    areas = sides[..., 0] * scale[..., 0] * sides[..., 1]
    to_beat, areas = areas * (1 - 1e-6), torch.where(exists, areas, torch.inf)

    bar: Wide = torch.inf
    best = torch.full((len(sets), 1), -1, device=x.device)
    for i in range(9):
        wins = areas[:, i : i + 1] < bar
        bar, best = torch.where(wins, to_beat[:, i : i + 1], bar), best.masked_fill(wins, i)
    frames = torch.cat([low, high, x * scale, y * scale], 2)
    frame = frames.gather(1, best.clamp(min=0)[..., None].expand(-1, -1, 6))[:, 0]
    x1, y1, x2, y2, cos, sin = (frame[:, i : i + 1] for i in range(6))
    corners = g.as_points(torch.cat([x2, y1, x1, y1, x1, y2, x2, y2], 1))
    return torch.where(best[..., None] < 0, sets[:, :4], g.rotate(corners, cos, sin) + origin)


def _min_area_polygons(pointsets: Tensor) -> Tensor:
    sets = _points(pointsets)
    parts = chunks(max(len(sets), 1), _EDGES_COST * 9 * 9, sets)
    return torch.cat([_least_rectangles(sets[x]).flatten(1).to(pointsets.dtype) for x in parts])


def _contains(points: Wide, polygons: Wide) -> Tensor:
    a = polygons - points
    b = g.next_corners(a)
    orientation, is_above = g.cross(a, b), a[..., 1] < 0
    crossings = ((is_above != (b[..., 1] < 0)) & ((orientation > 0) == is_above)).sum(1)
    is_on_edge = ((orientation == 0) & (g.dot(a, b) <= 0)).any(1)
    return ((crossings % 2 == 1) & ~is_on_edge).float()


def _points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    (rows, is_usable), corners = g.usable(points), _points(polygons)
    xy = wide(rows)[:, None]
    bounds = torch.where(is_usable[:, None], _bounds(xy), torch.nan)
    return touching_pairs(_contains, _EDGES_COST * 4, xy, corners, bounds, _bounds(corners))


backend.register("box_iou_quadri", _overlaps)
backend.register("nms_quadri", _nms)
backend.register("convex_iou", _convex_iou)
backend.register("convex_giou", _convex_giou)
backend.register("min_area_polygons", _min_area_polygons)
backend.register("points_in_polygons", _points_in_polygons)
