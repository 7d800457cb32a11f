"""`pointnet2_batch_cuda`, of OpenPCDet and PointNeXt.

Its functions write into their last argument, and those for gradients add to it. The sizes that come
first only repeat the tensors' shapes.
"""

from __future__ import annotations

from torch import Tensor

import cvops
from cvops.compat._adapters.points.pointnet2 import extension
from cvops.compat._mmcv_quirks import as_triples

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]


def farthest_point_sampling_wrapper(
    b: int, n: int, m: int, points: Tensor, scratch: Tensor, out: Tensor
) -> None:
    out.copy_(cvops.furthest_point_sample(as_triples(points), m))


furthest_point_sampling_wrapper = farthest_point_sampling_wrapper


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, k: int, centres: Tensor, points: Tensor, out: Tensor
) -> None:
    out.copy_(extension.ball_query(centres, points, radius, k))


def three_nn_wrapper(
    b: int, n: int, m: int, queries: Tensor, points: Tensor, squares: Tensor, indices: Tensor
) -> None:
    for out, result in zip((squares, indices), extension.three_nn(queries, points), strict=True):
        out.copy_(result)


def gather_points_wrapper(
    b: int, c: int, n: int, m: int, features: Tensor, indices: Tensor, out: Tensor
) -> None:
    out.copy_(cvops.gather_points(features.detach(), indices))


def gather_points_grad_wrapper(
    b: int, c: int, n: int, m: int, grad: Tensor, indices: Tensor, out: Tensor
) -> None:
    out.add_(extension.gather_points_grad(grad, indices, n))


def group_points_wrapper(
    b: int, c: int, n: int, m: int, k: int, features: Tensor, indices: Tensor, out: Tensor
) -> None:
    out.copy_(cvops.gather_points(features.detach(), indices.flatten(1)).view(out.shape))


def group_points_grad_wrapper(
    b: int, c: int, n: int, m: int, k: int, grad: Tensor, indices: Tensor, out: Tensor
) -> None:
    out.add_(extension.group_points_grad(grad, indices, n))


def three_interpolate_wrapper(
    b: int, c: int, m: int, n: int, features: Tensor, indices: Tensor, weight: Tensor, out: Tensor
) -> None:
    out.copy_(cvops.three_interpolate(features.detach(), indices, weight.detach()))


def three_interpolate_grad_wrapper(
    b: int, c: int, n: int, m: int, grad: Tensor, indices: Tensor, weight: Tensor, out: Tensor
) -> None:
    out.add_(extension.three_interpolate_grad(grad, indices, weight, m))
