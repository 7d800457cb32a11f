"""Farthest point sampling (Qi et al., "PointNet++", 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._clouds import MAX_COUNT, check_cloud
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor

__all__ = ["furthest_point_sample", "furthest_point_sample_with_dist"]


def _check(points_xyz: Tensor, num_points: int) -> None:
    check_cloud("points_xyz", points_xyz)
    check_range("num_points", num_points, 0, MAX_COUNT)


def _check_with_dist(points_dist: Tensor, num_points: int) -> None:
    shape = check_tensor("points_dist", points_dist, FLOAT_DTYPES, "B, N, N", None, None, None)
    check_tensor("points_dist", points_dist, FLOAT_DTYPES, "B, N, N", None, shape[1], shape[1])
    check_range("num_points", num_points, 0, MAX_COUNT)


def _picks(points: Tensor, num_points: int) -> Tensor:
    return points.new_empty(points.shape[0], num_points, dtype=torch.int32)


_operator = Operator(
    "furthest_point_sample",
    "Tensor points_xyz, SymInt num_points",
    differentiable=(),
    check=_check,
    output=_picks,
)
_with_dist = Operator(
    "furthest_point_sample_with_dist",
    "Tensor points_dist, SymInt num_points",
    differentiable=(),
    check=_check_with_dist,
    output=_picks,
)


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """Picks point 0, and then each time the point that is farthest from all picks so far.

    Args:
        points_xyz: (B, N, C), with any number of coordinates C.
        num_points: how many to pick. Once every distinct, finite point is taken, the remaining
            indices are 0.

    Returns:
        The picks' indices, (B, num_points) int32. Ties are broken as in mmcv.

    Example:
        >>> furthest_point_sample(torch.tensor([[[0.0], [1], [5], [3]]]), 3)
        tensor([[0, 2, 3]], dtype=torch.int32)
    """
    return _operator(points_xyz, num_points)


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """`furthest_point_sample` by a given matrix of distances.

    Args:
        points_dist: (B, N, N), where `points_dist[b, p, i]` is the distance from a picked point p
            to point i.
        num_points: how many to pick.

    Returns:
        The picks' indices, (B, num_points) int32.

    Example:
        >>> furthest_point_sample_with_dist(torch.tensor([[[0.0, 1, 5], [1, 0, 4], [5, 4, 0]]]), 3)
        tensor([[0, 2, 1]], dtype=torch.int32)
    """
    return _with_dist(points_dist, num_points)


FurthestPointSampling = function_form(furthest_point_sample)
FurthestPointSamplingWithDist = function_form(furthest_point_sample_with_dist)
