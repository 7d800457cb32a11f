"""Polygon geometry in plain PyTorch. Polygons are (..., corners, 2) in float64, and broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

SMALLEST_AREA, _EPSILON, _MAX_COORDINATE = 2.0**-120, 1e-14, 2.0**60


def usable(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows in float64, with zeros for non-finite or huge ones, and which are usable."""
    rows = (rows.cpu() if rows.device.type == "mps" else rows).double()
    is_usable = (rows.abs() <= _MAX_COORDINATE).all(-1)
    return torch.where(is_usable[..., None], rows, 0), is_usable


def as_points(rows: Tensor) -> Tensor:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // 2, 2)


def cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def rotate(points: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = points[..., 0], points[..., 1]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def next_corners(polygons: Tensor) -> Tensor:
    """Returns the corner after each corner, cyclically."""
    return torch.cat([polygons[..., 1:, :], polygons[..., :1, :]], -2)


def signed_area(polygons: Tensor) -> Tensor:
    """Applies the shoelace formula. An area that is lost in rounding error becomes 0."""
    corners = polygons - polygons[..., :1, :]
    twice = cross(corners, next_corners(corners)).sum(-1)
    terms = (corners[..., 0] * next_corners(corners)[..., 1]).abs().sum(-1)
    return torch.where(twice.abs() > terms * _EPSILON, twice / 2, 0)


def oriented(polygons: Tensor) -> Tensor:
    """Orders each polygon's corners so that its signed area is not negative."""
    return torch.where(signed_area(polygons)[..., None, None] < 0, polygons.flip(-2), polygons)


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    """Returns the intersection's area, as a signed sum of the area between each pair of edges."""
    edges = (
        (a[..., None, :], next_corners(a)[..., None, :]),
        (b[..., None, :, :], next_corners(b)[..., None, :, :]),
    )
    left = torch.maximum(*(torch.minimum(p[..., 0], q[..., 0]) for p, q in edges))
    right = torch.minimum(*(torch.maximum(p[..., 0], q[..., 0]) for p, q in edges))

    def gap(x: Tensor) -> Tensor:
        own, other = (
            p[..., 1] + (q - p)[..., 1] / (q - p)[..., 0] * (x - p[..., 0]) for p, q in edges
        )
        return own - other

    first, last = gap(left), gap(right)
    both = first.abs() + last.abs()
    between = (
        (right - left)
        * torch.where(first * last < 0, (first * first + last * last) / both, both)
        / 4
    )
    between = torch.where(left < right, between, 0)
    own, other = (q[..., 0] > p[..., 0] for p, q in edges)
    shared = torch.where(own == other, -between, between).sum((-1, -2))
    return torch.where(shared > between.sum((-1, -2)) * _EPSILON, shared, 0)


def _to_corners(polygons: Tensor, at_start: Tensor | float, at_end: Tensor | float) -> Tensor:
    edges = next_corners(polygons) - polygons
    normals = torch.stack([edges[..., 1], -edges[..., 0]], -1)
    ends = normals * at_end
    return normals * at_start + torch.cat([ends[..., -1:, :], ends[..., :-1, :]], -2)


def area_gradient(polygons: Tensor) -> Tensor:
    return _to_corners(polygons, 0.5, 0.5)


def shared_area_gradient(a: Tensor, b: Tensor, is_closed: bool) -> Tensor:
    """Returns the gradient of the intersection's area with respect to a's corners.

    A moving edge sweeps area only along the parts of it that are inside b. `is_closed` says whether
    an edge that lies on b's boundary counts as inside.
    """
    edges = (next_corners(a) - a)[..., None, :]
    squares = dot(edges, edges)
    starts, ends = (x[..., None, :, :] - a[..., None, :] for x in (b, next_corners(b)))
    side, next_side = cross(edges, starts), cross(edges, ends)
    along, next_along = (
        dot(edges, x) * (1 / torch.where(squares > 0, squares, 1)) for x in (starts, ends)
    )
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
        (signs * x).sum(-1, keepdim=True) for x in (1 - entries, (1 - entries * entries) / 2)
    )
    return _to_corners(a, length - moment, moment)


def hull(points: Tensor) -> Tensor:
    """Finds the convex hull of points (N, P, 2) by gift wrapping.

    It returns the corners' indices (N, P), padded with the first.
    """
    count, (x, y) = points.shape[1], (points[..., 0], points[..., 1])
    start = torch.where(y == y.amin(1, keepdim=True), x, torch.inf).argmin(1)
    indices, is_closed = [start], start < 0
    while len(indices) < count:
        index = indices[-1]
        steps = points - gather_corners(points, index[:, None])
        best = torch.zeros_like(points[:, 0])
        for i in range(count):
            step = steps[:, i]
            orientation = cross(best, step)
            is_better = (orientation < 0) | (
                (orientation == 0) & (dot(step, step) > dot(best, best))
            )
            best, index = (
                torch.where(is_better[:, None], step, best),
                torch.where(is_better, i, index),
            )
        is_closed = is_closed | (torch.stack(indices) == index).any(0)
        indices.append(torch.where(is_closed, start, index))
    return torch.stack(indices, 1)


def gather_corners(points: Tensor, indices: Tensor) -> Tensor:
    return points.gather(1, indices[..., None].expand(-1, -1, 2))


def iou(a: Tensor, b: Tensor, of_union: bool = True) -> Tensor:
    origin = a[..., :1, :]
    a, b = oriented(a - origin), oriented(b - origin)
    shared, first, second = shared_area(a, b), signed_area(a), signed_area(b)
    ratio = shared / (first + second - shared if of_union else first).clamp(min=0)
    is_defined = (shared > 0) & (first >= SMALLEST_AREA) & (second >= SMALLEST_AREA)
    return torch.where(is_defined, ratio.clamp(max=1), 0)
