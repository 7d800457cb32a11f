"""Launchers of farthest point sampling, k nearest neighbours and ball query."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, launch, register, working_dtype
from cvops.registry.tensors import common_dtype


def _sample(points: Tensor, count: int) -> Tensor:
    samples = points.new_empty(len(points), count, dtype=torch.int32)
    launch("furthest_point_sample", as_dense(points, working_dtype(points)), samples)
    return samples


def _sample_by_distances(distances: Tensor, count: int) -> Tensor:
    samples = distances.new_empty(len(distances), count, dtype=torch.int32)
    launch("sample_by_distances", distances.contiguous(), samples)
    return samples


def _nearest(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    dtype = common_dtype(points, queries)
    points, queries = (as_dense(x, dtype) for x in (points, queries))
    distances = new_output(points, (*queries.shape[:2], k))
    indices = torch.empty_like(distances, dtype=torch.int32)
    launch("nearest_points", points, queries, indices, distances)
    return indices, distances


def _ball_query(
    points: Tensor,
    centres: Tensor,
    point_counts: Tensor | None,
    centre_counts: Tensor | None,
    inner: float,
    outer: float,
    count: int,
) -> Tensor:
    clouds = (as_dense(x, common_dtype(points, centres)) for x in (points, centres))
    counts = (x if x is None else as_dense(x, torch.int64) for x in (point_counts, centre_counts))
    hits = points.new_empty(*centres.shape[:-1], count, dtype=torch.int32)
    launch("ball_query", *clouds, *counts, hits, inner=max(inner, 0), outer=outer)
    return hits


register("furthest_point_sample", _sample)
register("furthest_point_sample_with_dist", _sample_by_distances)
register("knn", _nearest)
register("ball_query", _ball_query)
