"""Launchers of farthest point sampling, k nearest neighbours and ball query."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_dense, as_indices, launch, register, working_dtype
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


def _ragged_sample(
    points: Tensor, offsets: Tensor, sample_offsets: Tensor, count: int, lowest_index_wins: bool
) -> Tensor:
    samples = points.new_empty(count, dtype=torch.int32)
    clouds = as_dense(points, working_dtype(points)), as_indices(offsets)
    picks = as_indices(sample_offsets), samples
    launch("ragged_sample", *clouds, *picks, lowest_index_wins=lowest_index_wins)
    return samples


def _ragged_operands(
    points: Tensor, offsets: Tensor, queries: Tensor | None, query_offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype = common_dtype(points, points if queries is None else queries)
    points, offsets = as_dense(points, dtype), as_indices(offsets)
    if queries is None or query_offsets is None:
        return points, offsets, points, offsets
    return points, offsets, as_dense(queries, dtype), as_indices(query_offsets)


def _ragged_nearest(
    points: Tensor, offsets: Tensor, k: int, queries: Tensor | None, query_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    points, offsets, queries, query_offsets = _ragged_operands(
        points, offsets, queries, query_offsets
    )
    distances = new_output(points, (len(queries), k))
    indices = torch.empty_like(distances, dtype=torch.int32)
    launch("ragged_knn", points, offsets, queries, query_offsets, indices, distances)
    return indices, distances


def _ragged_ball_query(
    points: Tensor,
    offsets: Tensor,
    radius: float,
    count: int,
    queries: Tensor | None,
    query_offsets: Tensor | None,
) -> Tensor:
    points, offsets, queries, query_offsets = _ragged_operands(
        points, offsets, queries, query_offsets
    )
    hits = points.new_empty(len(queries), count, dtype=torch.int32)
    launch("ragged_ball_query", points, offsets, queries, query_offsets, hits, radius=radius)
    return hits


register("furthest_point_sample", _sample)
register("furthest_point_sample_with_dist", _sample_by_distances)
register("knn", _nearest)
register("ball_query", _ball_query)
register("ragged_furthest_point_sample", _ragged_sample)
register("ragged_knn", _ragged_nearest)
register("ragged_ball_query", _ragged_ball_query)
