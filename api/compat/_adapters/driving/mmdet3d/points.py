"""The seven extensions that search and group points.

Their functions write into their last arguments, and those for gradients add to them. The sizes that
come first only repeat the tensors' shapes.
"""

from __future__ import annotations

from torch import Tensor

import cvops
from cvops.compat import _mmcv_quirks
from cvops.compat._adapters._shared.gradients import recomputed_gradients
from cvops.compat._adapters.points.pointnet2 import batch
from cvops.ops.points.knn import nearest


def _ball_query(
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    k: int,
    centres: Tensor,
    points: Tensor,
    out: Tensor,
) -> None:
    out.copy_(_mmcv_quirks.ball_query(min_radius, max_radius, k, points, centres))


def _knn(
    b: int,
    n: int,
    m: int,
    k: int,
    points: Tensor,
    centres: Tensor,
    indices: Tensor,
    squares: Tensor,
) -> None:
    found = nearest(_mmcv_quirks.as_triples(points), _mmcv_quirks.as_triples(centres), k)
    for out, result in zip((indices, squares), found, strict=True):
        out.copy_(result)


def _sample_by_distances(
    b: int, n: int, m: int, distances: Tensor, scratch: Tensor, out: Tensor
) -> None:
    out.copy_(cvops.furthest_point_sample_with_dist(distances, m))


def _assign_scores(*args: Tensor) -> None:
    """Seven integers come first. The original computes the sum, whatever the last one asks for."""
    *_, points, centres, scores, indices, out = args
    out.copy_(cvops.assign_score_withk(scores.detach(), points.detach(), centres.detach(), indices))


def _assign_scores_backward(*args: Tensor) -> None:
    *_, grad, points, centres, scores, indices, points_grad, centres_grad, scores_grad = args
    found = recomputed_gradients(cvops.assign_score_withk, grad, [scores, points, centres], indices)
    for out, gradient in zip((scores_grad, points_grad, centres_grad), found, strict=True):
        out.add_(gradient)


def _shared(*names: str) -> dict[str, object]:
    return {f"{name}_wrapper": getattr(batch, f"{name}_wrapper") for name in names}


BALL_QUERY = {"ball_query_wrapper": _ball_query}
KNN = {"knn_wrapper": _knn}
SAMPLING = {
    **_shared("furthest_point_sampling"),
    "furthest_point_sampling_with_dist_wrapper": _sample_by_distances,
}
GATHERING = _shared("gather_points", "gather_points_grad")
GROUPING = {"forward": batch.group_points_wrapper, "backward": batch.group_points_grad_wrapper}
INTERPOLATION = _shared("three_nn", "three_interpolate", "three_interpolate_grad")
SCORES = {
    "assign_score_withk_forward_wrapper": _assign_scores,
    "assign_score_withk_backward_wrapper": _assign_scores_backward,
}
