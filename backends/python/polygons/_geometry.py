"""common/polygons/geometry.h, for polygons (..., corners, 2) in float64 that broadcast."""

from __future__ import annotations

import torch
from torch import Tensor

SMALLEST_AREA, _NOISE, _FARTHEST = 2.0**-120, 1e-14, 2.0**60


def usable(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In float64 with zeros for a row that is not finite or is huge; and which rows are not so."""
    rows = (rows.cpu() if rows.device.type == "mps" else rows).double()
    is_usable = (rows.abs() <= _FARTHEST).all(-1)
    return torch.where(is_usable[..., None], rows, 0), is_usable


def as_points(rows: Tensor) -> Tensor:
    return rows.reshape(*rows.shape[:-1], rows.shape[-1] // 2, 2)


def cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1]


def turned(points: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x, y = points[..., 0], points[..., 1]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def following(polygons: Tensor) -> Tensor:
    return torch.cat([polygons[..., 1:, :], polygons[..., :1, :]], -2)


def signed_area(polygons: Tensor) -> Tensor:
    corners = polygons - polygons[..., :1, :]
    twice = cross(corners, following(corners)).sum(-1)
    terms = (corners[..., 0] * following(corners)[..., 1]).abs().sum(-1)
    return torch.where(twice.abs() > terms * _NOISE, twice / 2, 0)


def positive(polygons: Tensor) -> Tensor:
    return torch.where(signed_area(polygons)[..., None, None] < 0, polygons.flip(-2), polygons)


def shared_area(a: Tensor, b: Tensor) -> Tensor:
    """A sum over pairs of edges, of the area between them."""
    edges = (
        (a[..., None, :], following(a)[..., None, :]),
        (b[..., None, :, :], following(b)[..., None, :, :]),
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
    return torch.where(shared > between.sum((-1, -2)) * _NOISE, shared, 0)


def _to_corners(polygons: Tensor, at_start: Tensor | float, at_end: Tensor | float) -> Tensor:
    edges = following(polygons) - polygons
    normals = torch.stack([edges[..., 1], -edges[..., 0]], -1)
    ends = normals * at_end
    return normals * at_start + torch.cat([ends[..., -1:, :], ends[..., :-1, :]], -2)


def area_gradient(polygons: Tensor) -> Tensor:
    return _to_corners(polygons, 0.5, 0.5)


def shared_area_gradient(a: Tensor, b: Tensor, is_closed: bool) -> Tensor:
    """By a's corners: an edge sweeps area along the stretches of it that are inside b."""
    edges = (following(a) - a)[..., None, :]
    squares = dot(edges, edges)
    starts, ends = (x[..., None, :, :] - a[..., None, :] for x in (b, following(b)))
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
    """For (N, P, 2), the corners' numbers (N, P), padded with the first."""
    count, (x, y) = points.shape[1], (points[..., 0], points[..., 1])
    start = torch.where(y == y.amin(1, keepdim=True), x, torch.inf).argmin(1)
    numbers, is_closed = [start], start < 0
    while len(numbers) < count:
        number = numbers[-1]
        steps = points - at(points, number[:, None])
        best = torch.zeros_like(points[:, 0])
        for i in range(count):
            step = steps[:, i]
            turn = cross(best, step)
            is_better = (turn < 0) | ((turn == 0) & (dot(step, step) > dot(best, best)))
            best, number = (
                torch.where(is_better[:, None], step, best),
                torch.where(is_better, i, number),
            )
        is_closed = is_closed | (torch.stack(numbers) == number).any(0)
        numbers.append(torch.where(is_closed, start, number))
    return torch.stack(numbers, 1)


def at(points: Tensor, numbers: Tensor) -> Tensor:
    return points.gather(1, numbers[..., None].expand(-1, -1, 2))


def iou(a: Tensor, b: Tensor, of_union: bool = True) -> Tensor:
    origin = a[..., :1, :]
    a, b = positive(a - origin), positive(b - origin)
    shared, first, second = shared_area(a, b), signed_area(a), signed_area(b)
    ratio = shared / (first + second - shared if of_union else first).clamp(min=0)
    is_defined = (shared > 0) & (first >= SMALLEST_AREA) & (second >= SMALLEST_AREA)
    return torch.where(is_defined, ratio.clamp(max=1), 0)
