"""What the searches share. They compare every pair, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from cvops.backends.python.core._chunks import chunk_size

# A CPU compares about this many pairs at once.
_PAIRS = 2**22


def chunks(count: int, pairs_each: int, tensor: Tensor) -> Iterator[slice]:
    """Yields slices of `count` items, each few enough that its pairs suit the tensor's device."""
    step = max(chunk_size(_PAIRS, tensor, 8) // max(pairs_each, 1), 1)
    return (slice(first, first + step) for first in range(0, count, step))


def cloud_slices(offsets: Tensor) -> list[slice]:
    """Returns the rows of each cloud. Offsets that nothing has checked are first made to rise."""
    ends = list(accumulate([0, *offsets.tolist()[1:]], max))
    return list(map(slice, ends, ends[1:]))


def as_columns(points: Tensor) -> Tensor:
    """Turns (B, N, D) into (D, B, N), so that each coordinate is contiguous."""
    return points.permute(2, 0, 1).contiguous()


def squared_distances(points: Tensor, queries: Tensor) -> Tensor:
    """Compares columns (D, B, N) with columns (D, B, M), and returns (B, M, N).

    It sums column by column, so that every backend rounds alike.
    """
    if not len(points):
        return points.new_zeros(*queries.shape[1:], points.shape[2])
    squares = ((points[i, :, None] - queries[i, :, :, None]).square_() for i in range(len(points)))
    return reduce(Tensor.add_, squares)


def first_true_indices(mask: Tensor, count: int) -> Tensor:
    """Returns the first `count` indices at which the last axis is true, padded with -1."""
    length = mask.shape[-1]
    ranks = torch.arange(1, count + 1, dtype=torch.int32, device=mask.device)
    totals = mask.cumsum(-1, dtype=torch.int32).contiguous()
    indices = torch.searchsorted(totals, ranks.expand(*mask.shape[:-1], count).contiguous())
    return torch.where(indices < length, indices, -1)
