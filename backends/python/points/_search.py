"""What the searches share. They compare every pair, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

_PAIRS_AT_A_TIME = 2**22


def chunks(count: int, pairs_each: int) -> Iterator[slice]:
    """Yields slices of `count` items, each few enough that its pairs fit the bound."""
    step = max(_PAIRS_AT_A_TIME // max(pairs_each, 1), 1)
    return (slice(first, first + step) for first in range(0, count, step))


def cloud_slices(offsets: Tensor) -> list[slice]:
    """Returns the rows of each cloud. Offsets that nothing has checked are first made to rise."""
    ends = list(accumulate([0, *offsets.tolist()[1:]], max))
    return list(map(slice, ends, ends[1:]))


def squared_distances(points: Tensor, queries: Tensor) -> Tensor:
    """Returns (B, M, N), summed column by column so that every backend rounds alike."""
    sums = points.new_zeros(*queries.shape[:2], points.shape[1])
    for column in range(points.shape[2]):
        differences = points[:, None, :, column] - queries[:, :, None, column].to(points.dtype)
        sums = sums + differences * differences
    return sums


def first_true_indices(mask: Tensor, count: int) -> Tensor:
    """Returns the first `count` indices at which the last axis is true, padded with -1."""
    length = mask.shape[-1]
    indices = torch.where(mask, torch.arange(length, device=mask.device), length)
    indices = F.pad(indices, (0, max(count - length, 0)), value=length).topk(count, largest=False)[
        0
    ]
    return torch.where(indices < length, indices, -1)
