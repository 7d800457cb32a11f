"""The searches of VoteNet, PointRCNN, 3DSSD and DGCNN."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import furthest_point_sample, furthest_point_sample_with_dist
from cvops.ops.points.ball_query import operator as ball_query
from cvops.ops.points.knn import nearest as knn
from cvops.tools.workloads import Function, Workload, neighbours
from cvops.tools.workloads.points._scenes import rooms, streets, subsample


def _fpsample() -> Function:
    from fpsample import bucket_fps_kdline_sampling as sample

    return lambda clouds, count: [sample(x.numpy(), count, 7, 0) for x in clouds]


def _pykdtree(query: Callable[..., Any]) -> Function:
    from pykdtree.kdtree import KDTree

    return partial(query, lambda cloud: KDTree(cloud.numpy()))


def _tree_knn(tree: Function, clouds: Tensor, centres: Tensor, k: int) -> list[Any]:
    return [tree(x).query(y.numpy(), k) for x, y in zip(clouds, centres)]


def _tree_ball(
    tree: Function,
    clouds: Tensor,
    centres: Tensor,
    cloud_counts: None,
    centre_counts: None,
    min_radius: float,
    max_radius: float,
    k: int,
) -> list[Any]:
    """This keeps the k nearest points in the ball, where `ball_query` keeps the first k."""
    return [
        tree(x).query(y.numpy(), k, distance_upper_bound=max_radius)
        for x, y in zip(clouds, centres)
    ]


def _distances() -> tuple[Any, ...]:
    points = streets(2, 2048)
    return torch.cdist(points, points).square(), 512


def _ball_arguments(change: Callable[[Tensor], object]) -> tuple[Any, ...]:
    change(clouds := rooms(8, 40_000))
    return clouds, subsample(clouds, 2048), None, None, 0.0, 0.2, 64


def _knn_arguments(change: Callable[[Tensor], object], batch: int = 32) -> tuple[Any, ...]:
    change(clouds := rooms(batch, 4096))
    return clouds, clouds, 20


def _sampling_arguments(change: Callable[[Tensor], object]) -> tuple[Any, ...]:
    change(clouds := rooms(8, 40_000))
    return clouds, 2048


_DEGENERATE: dict[str, Callable[[Tensor], object]] = {
    "padded": lambda clouds: clouds[:, clouds.shape[1] // 2 :].zero_(),
    "outliers": lambda clouds: clouds[:, 1::100].mul_(1e6),
    "clumped": lambda clouds: clouds[:, ::2].mul_(1e-3),
}
_MODELS: dict[str, Any] = {
    "fps_votenet": (furthest_point_sample, _sampling_arguments, {"fpsample": _fpsample}),
    "ball_votenet": (ball_query, _ball_arguments, {"pykdtree": partial(_pykdtree, _tree_ball)}),
    "knn_dgcnn": (knn, _knn_arguments, {"pykdtree": partial(_pykdtree, _tree_knn)}),
}

WORKLOADS = {
    **{name: Workload(op, partial(make, id), peers) for name, (op, make, peers) in _MODELS.items()},
    "fps_kitti": Workload(
        furthest_point_sample, lambda: (streets(4, 16384), 4096), {"fpsample": _fpsample}
    ),
    "fps_small": Workload(
        furthest_point_sample, lambda: (rooms(2, 2048), 512), {"fpsample": _fpsample}, True
    ),
    "fps_distances": Workload(furthest_point_sample_with_dist, _distances, {}, True),
    "ball_small": Workload(
        ball_query,
        lambda: (x := rooms(2, 2048), subsample(x, 512), None, None, 0.0, 0.4, 32),
        _MODELS["ball_votenet"][2],
        True,
    ),
    "knn_small": Workload(knn, partial(_knn_arguments, id, 1), _MODELS["knn_dgcnn"][2], True),
}
for _name, (_, _make, _) in _MODELS.items():
    _makers = {variant: partial(_make, change) for variant, change in _DEGENERATE.items()}
    WORKLOADS |= neighbours(WORKLOADS, _name, **_makers)
