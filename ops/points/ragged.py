"""Searches on ragged batches: clouds of unequal size, concatenated and delimited by offsets."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cvops.ops.points._clouds import MAX_COUNT, as_size, check_numbering, check_radius, has_entries
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_range, check_tensor
from cvops.registry.tensors import common_dtype

__all__ = ["ragged_ball_query", "ragged_furthest_point_sample", "ragged_knn"]

_CLOUDS = "Tensor points, Tensor offsets"
_QUERIES = "Tensor? queries, Tensor? query_offsets"


def _check_clouds(points: Tensor, offsets: Tensor) -> None:
    count, _ = check_tensor("points", points, FLOAT_DTYPES, "N, C", None, None)
    check_numbering("points", count)
    check_tensor("offsets", offsets, INTEGER_DTYPES, "B + 1", None)
    if not has_entries(offsets):
        raise ValueError("offsets is empty; expected B + 1 entries, of which the first is 0")


def _check_queries(
    points: Tensor, offsets: Tensor, queries: Tensor | None, query_offsets: Tensor | None
) -> None:
    _check_clouds(points, offsets)
    if queries is not None and query_offsets is not None:
        check_tensor("queries", queries, FLOAT_DTYPES, "M, C", None, points.shape[1])
        check_tensor("query_offsets", query_offsets, INTEGER_DTYPES, "B + 1", offsets.shape[0])
    elif queries is not None or query_offsets is not None:
        absent = "queries" if queries is None else "query_offsets"
        raise ValueError(f"{absent} is None; expected both queries and query_offsets, or neither")


def _check_offsets(name: str, offsets: Tensor, total: int) -> None:
    values = offsets.tolist()
    if values[0] != 0 or values[-1] != total:
        raise ValueError(f"{name} runs from {values[0]} to {values[-1]}; expected 0 to {total}")
    if values != sorted(values):
        before, after = next(pair for pair in pairwise(values) if pair[0] > pair[1])
        raise ValueError(f"{name} has {after} after {before}; expected it never to decrease")


def _check_search_values(
    *, points: Tensor, offsets: Tensor, queries: Tensor | None, query_offsets: Tensor | None
) -> None:
    _check_offsets("offsets", offsets, len(points))
    if queries is not None and query_offsets is not None:
        _check_offsets("query_offsets", query_offsets, len(queries))


def _check_knn(points: Tensor, offsets: Tensor, k: int, queries: Any, query_offsets: Any) -> None:
    _check_queries(points, offsets, queries, query_offsets)
    check_range("k", k, 1, MAX_COUNT)


def _check_ball(
    points: Tensor,
    offsets: Tensor,
    radius: float,
    max_neighbours: int,
    queries: Tensor | None,
    query_offsets: Tensor | None,
) -> None:
    _check_queries(points, offsets, queries, query_offsets)
    check_radius(radius)
    check_range("max_neighbours", max_neighbours, 1, MAX_COUNT)


def _check_sampling(
    points: Tensor, offsets: Tensor, sample_offsets: Tensor, num_samples: int, _: bool
) -> None:
    _check_clouds(points, offsets)
    check_tensor("sample_offsets", sample_offsets, INTEGER_DTYPES, "B + 1", offsets.shape[0])
    check_range("num_samples", num_samples, 0, MAX_COUNT)


def _check_sampling_values(
    *, points: Tensor, offsets: Tensor, sample_offsets: Tensor, num_samples: int
) -> None:
    _check_offsets("offsets", offsets, len(points))
    _check_offsets("sample_offsets", sample_offsets, num_samples)


def _neighbours(*, points: Tensor, k: int, queries: Tensor | None) -> tuple[Tensor, Tensor]:
    queries = points if queries is None else queries
    shape, dtype = (queries.shape[0], k), common_dtype(points, queries)
    return points.new_empty(shape, dtype=torch.int32), points.new_empty(shape, dtype=dtype)


def _hits(*, points: Tensor, max_neighbours: int, queries: Tensor | None) -> Tensor:
    queries = points if queries is None else queries
    return points.new_empty(queries.shape[0], max_neighbours, dtype=torch.int32)


_knn = Operator(
    "ragged_knn",
    f"{_CLOUDS}, SymInt k, {_QUERIES}",
    differentiable=(),
    check=_check_knn,
    check_values=_check_search_values,
    output=_neighbours,
    returns="(Tensor, Tensor)",
)
_ball_query = Operator(
    "ragged_ball_query",
    f"{_CLOUDS}, float radius, SymInt max_neighbours, {_QUERIES}",
    differentiable=(),
    check=_check_ball,
    check_values=_check_search_values,
    output=_hits,
)
_sample = Operator(
    "ragged_furthest_point_sample",
    f"{_CLOUDS}, Tensor sample_offsets, SymInt num_samples, bool lowest_index_wins",
    differentiable=(),
    check=_check_sampling,
    check_values=_check_sampling_values,
    output=lambda *, points, num_samples: points.new_empty(num_samples, dtype=torch.int32),
)


def ragged_knn(
    points: Tensor,
    offsets: Tensor,
    k: int,
    queries: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Finds each query's k nearest points in its own cloud. A tie goes to the lower index.

    Args:
        points: the clouds' concatenated rows (N, C), with any number of coordinates C.
        offsets: (B + 1,), rising from 0 to N. Cloud b is `points[offsets[b] : offsets[b + 1]]`,
            and may be empty.
        k: the number of neighbours, at least 1.
        queries: (M, C). They default to the points, each of which then finds itself too.
        query_offsets: (B + 1,), rising from 0 to M.

    Returns:
        The neighbours' rows in `points`, (M, k) int32, and their squared distances (M, k), nearest
        first. If a cloud has too few points, the empty slots have the index -1 and an infinite
        distance. Neither result has a gradient.

    Example:
        >>> ragged_knn(torch.tensor([[0.0], [3], [1]]), torch.tensor([0, 2, 3]), 2)
        (tensor([[ 0,  1],
                [ 1,  0],
                [ 2, -1]], dtype=torch.int32), tensor([[0., 9.],
                [0., 9.],
                [0., inf]]))
    """
    return _knn(points, offsets, k, queries, query_offsets)


def ragged_ball_query(
    points: Tensor,
    offsets: Tensor,
    radius: float,
    max_neighbours: int,
    queries: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> Tensor:
    """Finds, in each query's own cloud, the first points in index order within a radius of it.

    Args:
        points: the clouds' concatenated rows (N, C), with any number of coordinates C.
        offsets: (B + 1,), rising from 0 to N. Cloud b is `points[offsets[b] : offsets[b + 1]]`,
            and may be empty.
        radius: a point counts if its distance is less than this.
        max_neighbours: how many slots each query has.
        queries: (M, C). They default to the points, each of which then counts for itself too.
        query_offsets: (B + 1,), rising from 0 to M.

    Returns:
        The neighbours' rows in `points`, (M, max_neighbours) int32. Empty slots come last, and
        have -1.

    Example:
        >>> ragged_ball_query(torch.tensor([[0.0], [1], [1]]), torch.tensor([0, 2, 3]), 1.5, 2)
        tensor([[ 0,  1],
                [ 0,  1],
                [ 2, -1]], dtype=torch.int32)
    """
    return _ball_query(points, offsets, radius, max_neighbours, queries, query_offsets)


def ragged_furthest_point_sample(
    points: Tensor,
    offsets: Tensor,
    sample_offsets: Tensor,
    num_samples: int | None = None,
    lowest_index_wins: bool = False,
) -> Tensor:
    """Picks each cloud's first point, and then each time the point farthest from its picks so far.

    Args:
        points: the clouds' concatenated rows (N, C), with any number of coordinates C.
        offsets: (B + 1,), rising from 0 to N. Cloud b is `points[offsets[b] : offsets[b + 1]]`,
            and may be empty.
        sample_offsets: (B + 1,), which delimits the result in the same way, and so says how many
            points to pick from each cloud.
        num_samples: the last of `sample_offsets`. Without it that value is read, which waits for
            a GPU.
        lowest_index_wins: whether the first of equally far points is picked. By default, ties are
            broken as in `furthest_point_sample`.

    Returns:
        The picks' rows in `points`, (num_samples,) int32. Once every distinct, finite point of a
        cloud is taken, its remaining slots have -1.

    Example:
        >>> points = torch.tensor([[0.0], [1], [5], [3]])
        >>> ragged_furthest_point_sample(points, torch.tensor([0, 3, 4]), torch.tensor([0, 2, 4]))
        tensor([ 0,  2,  3, -1], dtype=torch.int32)
    """
    if num_samples is None:
        # The operator refuses offsets of another shape or dtype, with a better message.
        is_readable = has_entries(sample_offsets) and sample_offsets.dtype in INTEGER_DTYPES
        num_samples = as_size(sample_offsets[-1]) if is_readable else 0
    return _sample(points, offsets, sample_offsets, num_samples, lowest_index_wins)
