"""`pointnet2_ops._ext` of erikwijmans/Pointnet2_PyTorch, and its copies named `pointnet2._ext`."""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops import gather_points, three_interpolate
from cvops import grouping_operation as group_points
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._mmcv_quirks import as_triples
from cvops.ops.points.knn import nearest

__all__ = [
    "ball_query",
    "cylinder_query",
    "furthest_point_sampling",
    "gather_points",
    "gather_points_grad",
    "group_points",
    "group_points_grad",
    "three_interpolate",
    "three_interpolate_grad",
    "three_nn",
]

_PADDING_NORM = 1e-3  # the original treats a point with at most this squared norm as padding


def furthest_point_sampling(points: Tensor, count: int) -> Tensor:
    """Skips points at the origin, as the original does, by making them copies of the first pick."""
    points = as_triples(points)
    is_padding = points.square().sum(2, keepdim=True) <= _PADDING_NORM
    return cvops.furthest_point_sample(torch.where(is_padding, points[:, :1], points), count)


def ball_query(centres: Tensor, points: Tensor, radius: float, count: int) -> Tensor:
    return cvops.ball_query(0.0, radius, count, as_triples(points), as_triples(centres))


def padded_with_first(found: Tensor) -> Tensor:
    """Fills the slots that hold -1 with their row's first index, or with 0 if it has none."""
    return torch.where(found < 0, found[..., :1].clamp(min=0), found)


def cylinder_query(
    centres: Tensor,
    points: Tensor,
    rotations: Tensor,
    radius: float,
    min_height: float,
    max_height: float,
    count: int,
) -> Tensor:
    """Only GraspNet's copy has this function."""
    matrices = rotations.reshape(*centres.shape[:2], 3, 3)
    cylinder = radius, min_height, max_height
    return padded_with_first(cvops.cylinder_query(points, centres, matrices, *cylinder, count))


def three_nn(queries: Tensor, points: Tensor) -> list[Tensor]:
    indices, squares = nearest(as_triples(points), as_triples(queries), 3)
    return [squares, indices]


def _like_features(grad: Tensor, points: int) -> Tensor:
    return grad.new_zeros(()).expand(*grad.shape[:2], points)


def gather_points_grad(grad: Tensor, indices: Tensor, points: int) -> Tensor:
    return gradients("gather_points", grad, _like_features(grad, points), indices)[0]


def group_points_grad(grad: Tensor, indices: Tensor, points: int) -> Tensor:
    return gather_points_grad(grad.flatten(2), indices.flatten(1), points)


def three_interpolate_grad(grad: Tensor, indices: Tensor, weight: Tensor, points: int) -> Tensor:
    inputs = _like_features(grad, points), indices, weight
    return gradients("three_interpolate", grad, *inputs, needs=(True, False))[0]
