"""`pointnet2_ops.pointnet2_utils`, the Python half of a package that is installed by its build."""

from __future__ import annotations

from torch import Tensor, nn

import cvops
from cvops import GroupAll
from cvops.compat._adapters.points.pointnet2 import extension
from cvops.compat._mmcv_quirks import three_nn as _three_nn
from cvops.ops.core._arguments import function_form

__all__ = [
    "BallQuery",
    "FurthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "ball_query",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]

furthest_point_sample = extension.furthest_point_sampling
gather_operation = cvops.gather_points
grouping_operation = cvops.grouping_operation
three_nn = _three_nn


def ball_query(radius: float, nsample: int, xyz: Tensor, new_xyz: Tensor) -> Tensor:
    return extension.ball_query(new_xyz, xyz, radius, nsample)


def three_interpolate(features: Tensor, idx: Tensor, weight: Tensor) -> Tensor:
    """In the original, the weights' gradient is zero."""
    return cvops.three_interpolate(features, idx, weight.detach())


class QueryAndGroup(nn.Module):
    """cvops' layer of this name, with the original's arguments and attributes."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        layer = cvops.QueryAndGroup(self.radius, self.nsample, use_xyz=self.use_xyz)
        return layer(xyz, new_xyz, features)


BallQuery = function_form(ball_query)
FurthestPointSampling = function_form(furthest_point_sample)
GatherOperation = function_form(gather_operation)
GroupingOperation = function_form(grouping_operation)
ThreeInterpolate = function_form(three_interpolate)
ThreeNN = function_form(three_nn)
