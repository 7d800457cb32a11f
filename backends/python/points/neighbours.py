"""k nearest neighbours and ball query in plain PyTorch, by brute force."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import (
    chunks,
    cloud_slices,
    first_true_indices,
    squared_distances,
)
from cvops.registry.tensors import common_dtype


def _nearest(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    points, (batch, count, _) = points.to(common_dtype(points, queries)), points.shape
    indices = points.new_zeros(*queries.shape[:2], k, dtype=torch.int32)
    squares, found = points.new_full(indices.shape, torch.inf), min(k, count)
    point_ids = torch.arange(count, device=points.device)
    for part in chunks(queries.shape[1] if found else 0, batch * count):
        distances = squared_distances(points, queries[:, part]).nan_to_num(torch.inf, torch.inf)
        # topk breaks ties arbitrarily, so it only supplies the k-th distance. A second topk then
        # takes all nearer points, and the lowest indices at that distance.
        last = distances.topk(found, largest=False)[0][..., -1:]
        ranks = torch.where(
            distances < last, point_ids - count, point_ids + count * (distances > last)
        )
        chosen = ranks.topk(found, largest=False)[1]
        least, order = distances.gather(2, chosen).sort(stable=True, dim=2)
        indices[:, part, :found] = torch.where(least < torch.inf, chosen.gather(2, order), 0).int()
        squares[:, part, :found] = least
    return indices, squares


def _hits(points: Tensor, centres: Tensor, inner: float, outer: float, count: int) -> Tensor:
    """Returns the first `count` points in each centre's shell, padded with -1."""
    points = points.to(common_dtype(points, centres))
    radii = torch.tensor([max(inner, 0), outer], dtype=points.dtype, device="cpu")
    inner, outer = radii.square().tolist()
    hits = points.new_empty(*centres.shape[:2], count, dtype=torch.int32)
    for part in chunks(centres.shape[1], len(points) * (points.shape[1] + count)):
        distances = squared_distances(points, centres[:, part])
        is_hit = (distances == 0) | ((distances >= inner) & (distances < outer))
        hits[:, part] = first_true_indices(is_hit, count).int()
    return hits


def _slices(counts: Tensor) -> list[slice]:
    ends = [0, *accumulate(max(count, 0) for count in counts.tolist())]
    return list(map(slice, ends, ends[1:]))


def _ball_query(
    points: Tensor,
    centres: Tensor,
    point_counts: Tensor | None,
    centre_counts: Tensor | None,
    inner: float,
    outer: float,
    count: int,
) -> Tensor:
    if point_counts is None or centre_counts is None:
        hits = _hits(points, centres, inner, outer, count)
        return torch.where(hits < 0, hits[..., :1].clamp(min=0), hits)
    hits = points.new_full((len(centres), count), -1, dtype=torch.int32)
    for cloud, its_centres in zip(_slices(point_counts), _slices(centre_counts)):
        hits[its_centres] = _hits(
            points[None, cloud], centres[None, its_centres], inner, outer, count
        )[0]
    first, rest = hits[:, :1], hits[:, 1:]
    return torch.cat([first, torch.where(rest < 0, first.clamp(min=0), rest)], 1)


def _ragged_knn(
    points: Tensor, offsets: Tensor, k: int, queries: Tensor | None, query_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    if queries is None or query_offsets is None:
        queries, query_offsets = points, offsets
    indices = points.new_full((len(queries), k), -1, dtype=torch.int32)
    squares = points.new_full(indices.shape, torch.inf, dtype=common_dtype(points, queries))
    for cloud, part in zip(cloud_slices(offsets), cloud_slices(query_offsets)):
        found, least = _nearest(points[None, cloud], queries[None, part], k)
        indices[part] = torch.where(least[0] < torch.inf, found[0] + cloud.start, -1)
        squares[part] = least[0]
    return indices, squares


def _ragged_ball_query(
    points: Tensor,
    offsets: Tensor,
    radius: float,
    count: int,
    queries: Tensor | None,
    query_offsets: Tensor | None,
) -> Tensor:
    if queries is None or query_offsets is None:
        queries, query_offsets = points, offsets
    hits = points.new_full((len(queries), count), -1, dtype=torch.int32)
    for cloud, part in zip(cloud_slices(offsets), cloud_slices(query_offsets)):
        found = _hits(points[None, cloud], queries[None, part], 0, radius, count)[0]
        hits[part] = torch.where(found < 0, -1, found + cloud.start)
    return hits


backend.register("knn", _nearest)
backend.register("ball_query", _ball_query)
backend.register("ragged_knn", _ragged_knn)
backend.register("ragged_ball_query", _ragged_ball_query)
