"""The calls of `mmcv._ext` for PointNet++, for edited copies of mmcv's wrappers.

They write into their arguments. mmcv also passes the tensors' sizes, which add nothing here.
"""

from __future__ import annotations

from torch import Tensor

import cvops
from cvops.compat import _mmcv_quirks
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._mmcv_quirks import as_triples
from cvops.ops.points.knn import nearest

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]


def furthest_point_sampling_forward(
    points: Tensor, scratch: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    idx.copy_(_mmcv_quirks.furthest_point_sample(points, m))


def furthest_point_sampling_with_dist_forward(
    distances: Tensor, scratch: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    idx.copy_(cvops.furthest_point_sample_with_dist(distances, m))


def ball_query_forward(
    new_xyz: Tensor,
    xyz: Tensor,
    idx: Tensor,
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
) -> None:
    idx.copy_(_mmcv_quirks.ball_query(min_radius, max_radius, nsample, xyz, new_xyz))


def knn_forward(
    xyz: Tensor, new_xyz: Tensor, idx: Tensor, dist2: Tensor, b: int, n: int, m: int, nsample: int
) -> None:
    indices, squares = nearest(as_triples(xyz), as_triples(new_xyz), nsample)
    idx.copy_(indices)
    dist2.copy_(squares)


def three_nn_forward(
    unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    knn_forward(known, unknown, idx, dist2, b=b, n=m, m=n, nsample=3)


def gather_points_forward(
    points: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    out.copy_(cvops.gather_points(points, idx))


def gather_points_backward(
    grad_out: Tensor, idx: Tensor, grad_points: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    """The gradient needs only the features' shape, so `grad_points` stands in for them."""
    grad_points.add_(*gradients("gather_points", grad_out, grad_points, idx))


def group_points_forward(
    points: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    out.copy_(cvops.grouping_operation(points, idx))


def group_points_backward(
    grad_out: Tensor,
    idx: Tensor,
    grad_points: Tensor,
    b: int,
    c: int,
    n: int,
    npoints: int,
    nsample: int,
) -> None:
    flat = grad_out.flatten(2), idx.flatten(1)
    gather_points_backward(*flat, grad_points, b=b, c=c, n=n, npoints=npoints * nsample)


def three_interpolate_forward(
    points: Tensor, idx: Tensor, weight: Tensor, out: Tensor, b: int, c: int, m: int, n: int
) -> None:
    out.copy_(cvops.three_interpolate(points, idx, weight))


def three_interpolate_backward(
    grad_out: Tensor,
    idx: Tensor,
    weight: Tensor,
    grad_points: Tensor,
    b: int,
    c: int,
    n: int,
    m: int,
) -> None:
    args = grad_points, idx, weight
    of_points, _ = gradients("three_interpolate", grad_out, *args, needs=(True, False))
    grad_points.add_(of_points)
