"""The searches of `pointops`. Its `offset` has each cloud's end, and no leading 0."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import cvops
from cvops.compat._adapters._shared.ragged import padded_with_first_row
from cvops.ops.points._rows import gather_rows
from cvops.registry.tensors import can_read

_EMPTY_SQUARE = 1e10  # the squared distance that the original gives an empty slot
_COINCIDENT_SQUARE = 1e-5  # A point at most this far is in every ball, whatever the radii.
_MOST_SLOTS = 2**24  # This bounds the scratch memory of a ball query.


def _offsets(ends: Tensor) -> Tensor:
    return F.pad(ends.int(), (1, 0))


def _queries(new_xyz: Tensor | None, new_offset: Tensor | None) -> tuple[Tensor | None, ...]:
    if new_xyz is None or new_offset is None:
        return None, None
    return new_xyz, _offsets(new_offset)


def _distances(squares: Tensor) -> Tensor:
    return squares.nan_to_num_(posinf=_EMPTY_SQUARE).sqrt_()


def rows_at(features: Tensor, idx: Tensor) -> Tensor:
    """Returns `features[idx]`, with zeros for the index -1."""
    for index in map(int, idx.aminmax()) if idx.is_cpu and can_read(idx) and idx.numel() else ():
        if not -1 <= index < len(features):
            raise IndexError(f"pointops: an index is {index}; expected -1 to {len(features) - 1}")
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
    return idx, _distances(squares)


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """Once a cloud has no distinct point left, the original repeats its first."""
    offsets, sample_offsets = _offsets(offset), _offsets(new_offset)
    idx = cvops.ragged_furthest_point_sample(xyz, offsets, sample_offsets)
    return padded_with_first_row(idx, xyz, offsets, sample_offsets)


def _search_shell(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offsets: Tensor,
    queries: Tensor,
    query_offsets: Tensor,
    choose: Callable[[Tensor], Tensor],
    needs_all_hits: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the indices and distances of `nsample` hits for each query.

    `choose` gets each query's squared distances, in the order of the points and infinite for a
    miss, and returns the places of those to keep.
    """
    if not min_radius < max_radius:
        raise AssertionError(f"min_radius is {min_radius}; expected less than {max_radius}")
    radius = max(max_radius, 1.001 * _COINCIDENT_SQUARE**0.5)

    def search(queries: Tensor, query_offsets: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        idx = cvops.ragged_ball_query(xyz, offsets, radius, slots, queries, query_offsets)
        squares = (rows_at(xyz, idx) - queries[:, None]).square_().sum(2)
        is_hit = (squares >= min_radius**2) & (squares < max_radius**2)
        is_hit = (idx >= 0) & (is_hit | (squares <= _COINCIDENT_SQUARE))
        is_cut_short = idx[:, -1] >= 0
        if not needs_all_hits:
            is_cut_short &= is_hit.sum(1) < nsample
        places = choose(squares.masked_fill_(~is_hit, torch.inf))
        idx, squares = idx.gather(1, places), squares.gather(1, places)
        # Only the crowded balls are searched again, so that they do not widen all the others.
        slots *= 4
        for rows in is_cut_short.nonzero()[:, 0].split(max(_MOST_SLOTS // slots, 1)):
            if len(rows):
                row_offsets = torch.searchsorted(rows, query_offsets.long())
                idx[rows], squares[rows] = search(queries[rows], row_offsets, slots)
        return idx, squares

    idx, squares = search(queries, query_offsets, nsample)
    return idx.masked_fill_(squares.isinf(), -1), _distances(squares)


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

    def evenly_spaced(squares: Tensor) -> Tensor:
        counts = squares.isfinite().sum(1, keepdim=True).clamp_(min=nsample)
        ranks = counts * torch.arange(nsample, device=xyz.device) // nsample
        return squares.argsort(dim=1, stable=True).gather(1, ranks)

    clouds = xyz, _offsets(offset), new_xyz, _offsets(new_offset)
    return _search_shell(
        nsample, max_radius, min_radius, *clouds, evenly_spaced, needs_all_hits=True
    )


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

    def first_hits(squares: Tensor) -> Tensor:
        return squares.isinf().byte().argsort(dim=1, stable=True)[:, :nsample]

    clouds = xyz[order], offsets, new_xyz, _offsets(new_offset)
    idx, distances = _search_shell(
        nsample, max_radius, min_radius, *clouds, first_hits, needs_all_hits=False
    )
    return F.pad(order, (0, 1), value=-1)[idx], distances
