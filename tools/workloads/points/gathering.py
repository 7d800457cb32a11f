"""VoteNet's second grouping, PointRCNN's last interpolation, and the points of pillars."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import ball_query, gather_points, three_interpolate, three_nn
from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.points.chamfer_distance import paired_distances
from cvops.tools.workloads import Workload, edited_neighbours, neighbours
from cvops.tools.workloads.points._scenes import rooms, streets, subsample


def _grouping_arguments(channels: int = 128) -> tuple[Any, ...]:
    clouds = subsample(rooms(8, 8192), 2048)
    indices = ball_query(0, 0.4, 32, clouds, clouds[:, :1024]).flatten(1)
    return torch.randn(8, channels, 2048, requires_grad=True), indices


def _by_gather(features: Tensor, indices: Tensor) -> Tensor:
    return features.gather(2, indices.long()[:, None].expand(-1, features.shape[1], -1))


def _interpolation_arguments(channels: int = 256) -> tuple[Any, ...]:
    clouds = streets(2, 16384)
    distances, indices = three_nn(clouds, subsample(clouds, 4096))
    return torch.randn(2, channels, 4096, requires_grad=True), indices, (-distances).softmax(2)


def _by_sum(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    values = _by_gather(features, indices.flatten(1)).unflatten(2, indices.shape[1:])
    return (values * weight[:, None].to(values.dtype)).sum(3)


def _rows(reduces: bool, channels: int = 64, in_first_group: int = 0) -> tuple[Any, ...]:
    groups = torch.randint(24_000, (100_000,))
    groups[torch.randperm(100_000)[:in_first_group]] = 0
    features = torch.randn(100_000 if reduces else 24_000, channels, requires_grad=True)
    return (features, groups, groups.bincount(), "max") if reduces else (features, groups)


def _by_scatter(features: Tensor, groups: Tensor, counts: Tensor, _: str) -> Tensor:
    """Unlike cvops, this splits the gradient of a maximum among the rows that tie for it."""
    start = features.new_full((len(counts), features.shape[1]), -torch.inf)
    return start.scatter_reduce(0, groups[:, None].expand_as(features), features, "amax")


def _chamfer_pairs() -> tuple[Tensor, ...]:
    queries, points = (torch.randn(8, 16_384, 3, requires_grad=True) for _ in range(2))
    return queries, points, torch.randint(16_384, (8, 16_384))


WORKLOADS = {
    "paired_distances": Workload(paired_distances, _chamfer_pairs, {}, True),
    "group_votenet": Workload(
        gather_points, _grouping_arguments, {"eager": lambda: _by_gather}, True
    ),
    "interp_pointrcnn": Workload(
        three_interpolate, _interpolation_arguments, {"eager": lambda: _by_sum}, True
    ),
    "rows_gather": Workload(
        gather_rows,
        lambda: _rows(False),
        {"eager": lambda: lambda x, i: x.index_select(0, i)},
        True,
    ),
    "rows_max": Workload(reduce_rows, lambda: _rows(True), {"eager": lambda: _by_scatter}, True),
}
for _name, _make in (
    ("group_votenet", _grouping_arguments),
    ("interp_pointrcnn", _interpolation_arguments),
):
    WORKLOADS |= neighbours(WORKLOADS, _name, three_channels=partial(_make, 3))
    WORKLOADS |= edited_neighbours(
        WORKLOADS, _name, "indices", padded=lambda x: x[:, x.shape[1] // 2 :].zero_()
    )
for _name, _reduces in ("rows_gather", False), ("rows_max", True):
    WORKLOADS |= neighbours(
        WORKLOADS,
        _name,
        three_channels=partial(_rows, _reduces, 3),
        one_large_group=partial(_rows, _reduces, in_first_group=50_000),
    )
WORKLOADS |= edited_neighbours(
    WORKLOADS, "paired_distances", "indices", padded=lambda x: x[:, ::2].zero_()
)
