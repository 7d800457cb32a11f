"""Launchers of k nearest neighbours and ball query, on dense, stacked and ragged batches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import LazyKernels, ceil_div, dtype_refusal, launch
from cvops.backends.triton.points._clouds import as_coordinates, safe_offsets

kernels = LazyKernels("points._neighbour_kernels")

# These are where the clouds end among the points and among the queries, or None for a dense batch.
Ends = tuple[Tensor, Tensor] | None

# A program takes this many queries. Ball query also scans this many words of 32 points at once.
_QUERIES, _WORDS = 64, 4
# A query keeps this many neighbours in registers, and scans its cloud again if it needs more.
_MOST_SLOTS = 32
# The square of a smaller radius may be 0 in float32.
_TINY_RADIUS = 1e-18


def _search(
    kernel: Any, points: Tensor, queries: Tensor, ends: Ends, *args: Any, **constants: Any
) -> None:
    points, queries = as_coordinates(points), as_coordinates(queries)
    # The kernels read whole words, which may end beyond the last point.
    rows = points.new_empty(points.numel() + 32 * _WORDS * points.shape[-1])
    rows[: points.numel()] = points.flatten()
    batch: tuple[Any, ...]
    if ends is None:
        programs = len(queries) * ceil_div(queries.shape[1], _QUERIES)
        batch = None, None, None, points.shape[1], queries.shape[1]
    else:
        offsets, query_offsets = map(safe_offsets, ends, (len(points), len(queries)))
        # The host does not know the clouds' sizes. Each gets a program for every multiple of
        # _QUERIES among its queries' rows and one more, which is enough.
        count = len(offsets) - 1
        programs = len(queries) // _QUERIES + count if count else 0
        numbers = torch.arange(programs, device=points.device)
        first_programs = query_offsets[:-1] // _QUERIES + numbers[:count]
        clouds = torch.searchsorted(first_programs, numbers, right=True) - 1
        batch = offsets, query_offsets, clouds, 0, 0
    constants |= {"COLUMNS": points.shape[-1], "QUERIES": _QUERIES, "enable_fp_fusion": False}
    launch(kernel, (programs,), rows, queries, *batch, *args, **constants)


def _nearest(points: Tensor, queries: Tensor, k: int, ends: Ends = None) -> tuple[Tensor, Tensor]:
    shape = *queries.shape[:-1], k
    indices = points.new_full(shape, 0 if ends is None else -1, dtype=torch.int32)
    squares = points.new_full(shape, torch.inf, dtype=torch.float32)
    slots = ceil_div(k, ceil_div(k, _MOST_SLOTS))
    _search(kernels.nearest, points, queries, ends, indices, squares, k, SLOTS=slots, num_warps=2)
    return indices, squares


def _hits(
    points: Tensor,
    centres: Tensor,
    ends: Ends,
    inner: float,
    outer: float,
    count: int,
    numbers_all_rows: bool = False,
) -> Tensor:
    """Returns the first `count` points in each centre's shell, padded with -1."""
    hits = points.new_full((*centres.shape[:-1], count), -1, dtype=torch.int32)
    _search(
        kernels.in_ball,
        *(points, centres, ends, hits, count, max(inner, 0.0), outer),
        WORDS=_WORDS,
        HAS_HOLE=inner > 0 or outer < _TINY_RADIUS,
        NUMBERS_ALL_ROWS=numbers_all_rows,
        num_warps=2 * _WORDS,
    )
    return hits


def _ball_query(
    points: Tensor,
    centres: Tensor,
    point_counts: Tensor | None,
    centre_counts: Tensor | None,
    inner: float,
    outer: float,
    count: int,
) -> Tensor:
    ends = None
    if point_counts is not None and centre_counts is not None:
        ends = point_counts.clamp(min=0).cumsum(0), centre_counts.clamp(min=0).cumsum(0)
    hits = _hits(points, centres, ends, inner, outer, count)
    padded = torch.where(hits < 0, hits[..., :1].clamp(min=0), hits)
    if ends is not None:  # In a stacked batch, -1 marks an empty ball.
        padded[:, 0] = hits[:, 0]
    return padded


def _ragged_knn(
    points: Tensor, offsets: Tensor, k: int, queries: Tensor | None, query_offsets: Tensor | None
) -> tuple[Tensor, Tensor]:
    if queries is None or query_offsets is None:
        queries, query_offsets = points, offsets
    return _nearest(points, queries, k, (offsets[1:], query_offsets[1:]))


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
    ends = offsets[1:], query_offsets[1:]
    return _hits(points, queries, ends, 0.0, radius, count, numbers_all_rows=True)


def _refuse(*args: Any) -> str | None:
    return dtype_refusal(*(each for each in args if isinstance(each, Tensor)))


backend.register("knn", _nearest, refuse=_refuse)
backend.register("ball_query", _ball_query, refuse=_refuse)
backend.register("ragged_knn", _ragged_knn, refuse=_refuse)
backend.register("ragged_ball_query", _ragged_ball_query, refuse=_refuse)
