"""Registers the plans of farthest point sampling and of the searches for neighbours."""

from cvops.backends.common.core.native import planned, register

for _op in (
    "furthest_point_sample",
    "furthest_point_sample_with_dist",
    "knn",
    "ball_query",
    "ragged_furthest_point_sample",
    "ragged_knn",
    "ragged_ball_query",
    "voxel_query",
    "cylinder_query",
):
    register(_op, planned(_op))
