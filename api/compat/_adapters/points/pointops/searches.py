"""The searches of `pointops`. Its `offset` has each cloud's end, and no leading 0."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import cvops
from cvops.ops.points._rows import gather_rows

_EMPTY_SQUARE = 1e10  # the squared distance that the original gives an empty slot
_COINCIDENT_SQUARE = 1e-5  # A point at most this far is in every ball, whatever the radii.


def _offsets(ends: Tensor) -> Tensor:
    return F.pad(ends.int(), (1, 0))


def _queries(new_xyz: Tensor | None, new_offset: Tensor | None) -> tuple[Tensor | None, ...]:
    if new_xyz is None or new_offset is None:
        return None, None
    return new_xyz, _offsets(new_offset)


def rows_at(features: Tensor, idx: Tensor) -> Tensor:
    """Returns `features[idx]`, with zeros for the index -1."""
    rows = gather_rows(features.flatten(1), idx.flatten())
    return rows.view(*idx.shape, *features.shape[1:])


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    idx, squares = cvops.ragged_knn(xyz, _offsets(offset), nsample, *_queries(new_xyz, new_offset))
    return idx, squares.nan_to_num_(posinf=_EMPTY_SQUARE).sqrt_()


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Once a cloud has no distinct point left, the original repeats its first."""
    offsets, sample_offsets = _offsets(offset), _offsets(new_offset)
    idx = cvops.ragged_furthest_point_sample(xyz, offsets, sample_offsets)
    firsts = offsets[:-1].repeat_interleave(sample_offsets.diff(), output_size=len(idx))
    return torch.where(idx < 0, firsts, idx)


def _hits_in_shell(
    enough: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offsets: Tensor,
    queries: Tensor,
    query_offsets: Tensor,
    finds_all: bool,
) -> tuple[Tensor, Tensor]:
    """Returns indices in rising order, and squared distances that are infinite for a miss.

    It widens the search until every query has all its hits, or `enough` if that suffices.
    """
    if not min_radius < max_radius:
        raise AssertionError(f"min_radius is {min_radius}; expected less than {max_radius}")
    radius, slots = max(max_radius, 1.001 * _COINCIDENT_SQUARE**0.5), enough
    while True:
        idx = cvops.ragged_ball_query(xyz, offsets, radius, slots, queries, query_offsets)
        squares = (rows_at(xyz, idx) - queries[:, None]).square_().sum(2)
        is_hit = (squares >= min_radius**2) & (squares < max_radius**2)
        is_hit = (idx >= 0) & (is_hit | (squares <= _COINCIDENT_SQUARE))
        is_done = idx[:, -1] < 0
        if (is_done if finds_all else is_done | (is_hit.sum(1) >= enough)).all():
            return idx, squares.masked_fill_(~is_hit, torch.inf)
        slots *= 2


def _chosen(idx: Tensor, squares: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    squares = squares.gather(1, places)
    idx = idx.gather(1, places).masked_fill_(squares.isinf(), -1)
    return idx, squares.nan_to_num_(posinf=_EMPTY_SQUARE).sqrt_()


@torch.no_grad()
def ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes evenly spaced hits by distance. The original means to, but its sort is faulty."""
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    clouds = xyz, _offsets(offset), new_xyz, _offsets(new_offset)
    idx, squares = _hits_in_shell(nsample, max_radius, min_radius, *clouds, finds_all=True)
    counts = squares.isfinite().sum(1, keepdim=True).clamp_(min=nsample)
    ranks = counts * torch.arange(nsample, device=xyz.device) // nsample
    return _chosen(idx, squares, squares.argsort(dim=1, stable=True).gather(1, ranks))


@torch.no_grad()
def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if new_xyz is None or new_offset is None:
        new_xyz, new_offset = xyz, offset
    # Each cloud draws its own permutation, so that a seed gives what it gives in the original.
    offsets = _offsets(offset)
    order = torch.cat(
        [
            torch.randperm(end - start, dtype=torch.int32, device=offset.device) + start
            for start, end in pairwise(offsets.tolist())
        ]
    )
    clouds = xyz[order], offsets, new_xyz, _offsets(new_offset)
    idx, squares = _hits_in_shell(nsample, max_radius, min_radius, *clouds, finds_all=False)
    places = squares.isinf().byte().argsort(dim=1, stable=True)[:, :nsample]
    return _chosen(F.pad(order, (0, 1))[idx], squares, places)
