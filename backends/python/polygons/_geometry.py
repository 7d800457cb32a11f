"""Polygon geometry in plain PyTorch. Polygons are wide tensors (..., corners, 2), and broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python.core._wide import Wide, difference
from cvops.backends.python.points._search import chunks
from cvops.registry.tensors import widened

SMALLEST_AREA, _MAX_COORDINATE = 2.0**-120, 2.0**60


def _epsilon(terms: Wide) -> float:
    """Returns the share of a sum's terms below which the sum is only rounding error."""
    return 1e-14 if terms.dtype == torch.float64 else 2.0**-43


def usable(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows with zeros for non-finite or huge ones, and which are usable."""
    rows = widened(rows)
    is_usable = (rows.abs() <= _MAX_COORDINATE).all(-1)
    return torch.where(is_usable[..., None], rows, 0), is_usable


def as_points(rows: Wide) -> Wide:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // 2, 2)


def cross(a: Wide, b: Wide) -> Wide:
    return difference(a[..., 0] * b[..., 1], a[..., 1] * b[..., 0])


def dot(a: Wide, b: Wide) -> Wide:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def rotate(points: Wide, cos: Wide, sin: Wide) -> Wide:
    x, y = points[..., 0], points[..., 1]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def next_corners(polygons: Wide) -> Wide:
    """Returns the corner after each corner, cyclically."""
    return torch.cat([polygons[..., 1:, :], polygons[..., :1, :]], -2)


def signed_area(polygons: Wide) -> Wide:
    """Applies the shoelace formula. An area that is lost in rounding error becomes 0."""
    corners = polygons - polygons[..., :1, :]
    products = corners * next_corners(corners).flip(-1)
    twice, terms = (products[..., 0] - products[..., 1]).sum(-1), products[..., 0].abs().sum(-1)
    return torch.where(twice.abs() > terms * _epsilon(terms), twice / 2, 0)


def oriented(polygons: Wide) -> tuple[Wide, Wide]:
    """Orders each polygon's corners so that its signed area is not negative. Returns both."""
    area = signed_area(polygons)
    return torch.where(area[..., None, None] < 0, polygons.flip(-2), polygons), area.abs()


def shared_area(a: Wide, b: Wide) -> Wide:
    """Returns the intersection's area, as a signed sum of the area between each pair of edges."""
    edges = (
        (a[..., None, :], next_corners(a)[..., None, :]),
        (b[..., None, :, :], next_corners(b)[..., None, :, :]),
    )
    left = torch.maximum(*(torch.minimum(p[..., 0], q[..., 0]) for p, q in edges))
    right = torch.minimum(*(torch.maximum(p[..., 0], q[..., 0]) for p, q in edges))

    ends = torch.stack([left, right])

    def heights(p: Wide, q: Wide) -> Wide:
        step = q - p
        return p[..., 1] + step[..., 1] / step[..., 0] * (ends - p[..., 0])

    gaps = heights(*edges[0]) - heights(*edges[1])
    first, last = gaps[0], gaps[1]
    both = first.abs() + last.abs()
    between = (
        (right - left)
        * torch.where(first * last < 0, (first * first + last * last) / both, both)
        / 4
    )
    between = torch.where(left < right, between, 0).flatten(-2)
    own, other = (q[..., 0] > p[..., 0] for p, q in edges)
    shared = torch.where((own == other).flatten(-2), -between, between).sum(-1)
    return torch.where(shared > between.sum(-1) * _epsilon(between), shared, 0)


def _to_corners(polygons: Wide, at_start: Wide, at_end: Wide) -> Wide:
    edges = next_corners(polygons) - polygons
    normals = torch.stack([edges[..., 1], -edges[..., 0]], -1)
    ends = normals * at_end
    return normals * at_start + torch.cat([ends[..., -1:, :], ends[..., :-1, :]], -2)


def area_gradient(polygons: Wide) -> Wide:
    return _to_corners(polygons, 0.5, 0.5)


def shared_area_gradient(a: Wide, b: Wide, is_closed: Tensor | bool) -> Wide:
    """Returns the gradient of the intersection's area with respect to a's corners.

    A moving edge sweeps area only along the parts of it that are inside b. `is_closed` says whether
    an edge that lies on b's boundary counts as inside.
    """
    edges = (next_corners(a) - a)[..., None, :]
    squares = dot(edges, edges)
    starts = b[..., None, :, :] - a[..., None, :]
    side, along = (
        cross(edges, starts),
        dot(edges, starts) * (1 / torch.where(squares > 0, squares, 1)),
    )
    next_side, next_along = side.roll(-1, -1), along.roll(-1, -1)
    crosses = (side > 0) != (next_side > 0)
    crossing = along + (next_along - along) * (side / torch.where(crosses, side - next_side, 1))
    is_on_boundary = ((side == 0) & (next_side == 0) & ((next_along < along) == is_closed)).to(
        a.dtype
    )
    entries = torch.cat([crossing, next_along, along], -1).clamp(0, 1)
    signs = torch.cat(
        [torch.where(side > 0, 1, -1) * crosses.to(a.dtype), is_on_boundary, -is_on_boundary], -1
    )
    length, moment = (
        (signs * x).sum(-1)[..., None] for x in (1 - entries, (1 - entries * entries) / 2)
    )
    return _to_corners(a, length - moment, moment)


def _successors(points: Wide) -> Tensor:
    """Returns for each point the next corner of the hull, if the point is itself a corner."""
    xy = torch.stack([points[..., 0], points[..., 1]])
    steps = xy[:, :, None] - xy[..., None]
    # This is (x, y, squared length) of the step from each point to each.
    steps = torch.cat([steps, (steps[0] * steps[0] + steps[1] * steps[1])[None]])
    best = steps[..., 0]
    indices = torch.zeros(points.shape[:2], dtype=torch.int64, device=points.device)
    for i in range(1, points.shape[1]):
        step = steps[..., i]
        turn = difference(best[0] * step[1], best[1] * step[0])
        is_better = torch.where(turn == 0, step[2] > best[2], turn < 0)
        best = torch.where(is_better, step, best)
        indices.masked_fill_(is_better, i)
    return indices


def hull(points: Wide) -> Tensor:
    """Finds the convex hull of points (N, P, 2) by gift wrapping.

    It returns the corners' indices (N, P), padded with the first.
    """
    count, (x, y) = points.shape[1], (points[..., 0], points[..., 1])
    lowest = torch.where(y == y.amin(1)[:, None], x, torch.inf)
    start = (lowest == lowest.amin(1)[:, None]).int().argmax(1, keepdim=True)
    parts = chunks(max(len(points), 1), 4 * count**2, points)
    successors, walk = torch.cat([_successors(points[part]) for part in parts]), [start]
    while len(walk) < count:
        walk.append(successors.gather(1, walk[-1]))
    indices = torch.cat(walk, 1)
    is_repeat = (indices[:, :, None] == indices[:, None]).tril(-1).any(2)
    return torch.where(is_repeat.cumsum(1) > 0, start, indices)


def gather_corners(points: Wide, indices: Tensor) -> Wide:
    return points.gather(1, indices[..., None].expand(-1, -1, 2))


def iou(a: Wide, b: Wide, of_union: bool = True) -> Wide:
    origin = a[..., :1, :]
    (a, first), (b, second) = oriented(a - origin), oriented(b - origin)
    shared = shared_area(a, b)
    ratio = shared / (first + second - shared if of_union else first).clamp(min=0)
    is_defined = (shared > 0) & (first >= SMALLEST_AREA) & (second >= SMALLEST_AREA)
    return torch.where(is_defined, ratio.clamp(max=1), 0)
