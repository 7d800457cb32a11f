"""k nearest neighbours and ball query in plain PyTorch, by brute force."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import (
    as_columns,
    chunks,
    cloud_slices,
    first_true_indices,
    squared_distances,
)
from cvops.registry.tensors import common_dtype


def _least(distances: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the `count` least of the last axis and their indices, the lower index first in a tie.

    `topk` would break ties arbitrarily, and sorting all the distances would be slow.
    """
    if count == 1:
        return distances.min(-1, keepdim=True)
    least, indices = distances.sort(stable=True, dim=-1)
    return least[..., :count], indices[..., :count]


def _least_by_runs(distances: Tensor, count: int, run: int) -> tuple[Tensor, Tensor]:
    """Does the same among runs of consecutive points first.

    The nearest points all lie in the `count` runs whose own nearest points are nearest.
    """
    runs = distances.unflatten(2, (-1, run))
    chosen = _least(runs.amin(3), count)[1].sort(2)[0]
    candidates = runs.gather(2, chosen[..., None].expand(-1, -1, -1, run))
    least, places = _least(candidates.flatten(2), count)
    return least, chosen.gather(2, places // run) * run + places % run


def _nearest(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    dtype, (batch, count, columns) = common_dtype(points, queries), points.shape
    indices = points.new_zeros(*queries.shape[:2], k, dtype=torch.int32)
    squares, found = points.new_full(indices.shape, torch.inf, dtype=dtype), min(k, count)
    # This length about balances the number of runs with the number of candidates.
    run = 2 ** (math.isqrt(count // found).bit_length()) if found > 1 and columns else 1
    # With these stand-ins, a distance that is not finite is infinite and never NaN.
    points = as_columns(points.to(dtype).nan_to_num(torch.inf, torch.inf, torch.inf))
    queries = as_columns(queries.to(dtype).nan_to_num(-torch.inf, -torch.inf, -torch.inf))
    select: Callable[..., tuple[Tensor, Tensor]] = _least
    if run > 4:
        points = F.pad(points, (0, -count % run), value=torch.inf)
        select = partial(_least_by_runs, run=run)
    for part in chunks(queries.shape[2] if found and batch else 0, batch * count, points):
        least, chosen = select(squared_distances(points, queries[..., part]), found)
        indices[:, part, :found] = torch.where(least < torch.inf, chosen, 0)
        squares[:, part, :found] = least
    return indices, squares


def _hits(points: Tensor, centres: Tensor, inner: float, outer: float, count: int) -> Tensor:
    """Returns the first `count` points in each centre's shell, padded with -1."""
    dtype, (batch, length, _) = common_dtype(points, centres), points.shape
    radii = torch.tensor([max(inner, 0), outer], dtype=dtype, device="cpu")
    inner, outer = radii.square().tolist()
    hits = points.new_empty(*centres.shape[:2], count, dtype=torch.int32)
    points, centres = as_columns(points.to(dtype)), as_columns(centres.to(dtype))
    for part in chunks(centres.shape[2], batch * (length + count), points):
        distances = squared_distances(points, centres[..., part])
        is_hit = distances < outer
        if inner > 0 or not outer > 0:
            is_hit = (is_hit & (distances >= inner)) | (distances == 0)
        hits[:, part] = first_true_indices(is_hit, count)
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
