"""Farthest point sampling in plain PyTorch, one pick at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import as_columns, cloud_slices
from cvops.registry.tensors import widened


def _tie_order(count: int, device: torch.device) -> Tensor:
    """Returns mmcv's order among ties: by the index's reversed low bits, and then by the index."""
    ranks = [0]
    for _ in range(min(count, 1024).bit_length() - 1):
        ranks = [2 * rank + bit for bit in (0, 1) for rank in ranks]
    table = torch.tensor(ranks, device=device)
    return table[torch.arange(count, device=device) % len(ranks)].sort(stable=True, dim=0)[1]


def _sample(
    nearest: Tensor, order: Tensor, count: int, distances_from: Callable[[Tensor], Tensor]
) -> Tensor:
    """Works on the points in their `order` among ties, in which `argmax` takes the first.

    `nearest` (B, N) is each point's distance before the first pick, which is point 0 in any order.
    A pick is (B, 1). The loop never waits for the device, so its time is that of its launches.
    """
    if nearest.numel() == 0 or count == 0:
        return nearest.new_zeros(len(nearest), count, dtype=torch.int32)
    picks = [nearest.new_zeros(len(nearest), 1, dtype=torch.int64)]
    for _ in range(count - 1):
        nearest = torch.fmin(nearest, distances_from(picks[-1]))
        picks.append(nearest.argmax(1, keepdim=True))
    return order[torch.cat(picks, 1)].int()


def _by_coordinates(points: Tensor, count: int, lowest_index_wins: bool = False) -> Tensor:
    batch, length, width = points.shape
    order = (torch.arange if lowest_index_wins else _tie_order)(length, device=points.device)
    columns = as_columns(widened(points).index_select(1, order))
    nearest = columns.new_zeros(batch, length).masked_fill(columns.isfinite().all(0), torch.inf)
    squares = torch.empty_like(columns)
    by_column = [squares[i] for i in range(width)]

    def distances_from(pick: Tensor) -> Tensor:
        torch.sub(columns, columns.gather(2, pick.expand(width, batch, 1)), out=squares).square_()
        # The columns are added in order, so that every backend rounds alike. On an accelerator a
        # running sum does that in one launch, but the CPU's would keep more digits.
        if width > 3 and not squares.is_cpu:
            return squares.cumsum(0)[-1]
        return reduce(Tensor.add_, by_column) if width else squares.sum(0)

    return _sample(nearest, order, count, distances_from)


def _by_distances(distances: Tensor, count: int) -> Tensor:
    batch, length, _ = distances.shape
    clouds = torch.arange(batch, device=distances.device)[:, None]
    order = _tie_order(length, distances.device)
    nearest = distances.new_full((batch, length), torch.inf)
    return _sample(nearest, order, count, lambda pick: distances[clouds, order[pick], order])


def _ragged(
    points: Tensor, offsets: Tensor, sample_offsets: Tensor, count: int, lowest_index_wins: bool
) -> Tensor:
    samples = points.new_full((count,), -1, dtype=torch.int32)
    for cloud, part in zip(cloud_slices(offsets), cloud_slices(sample_offsets)):
        if len(points[cloud]) and (wanted := len(samples[part])):
            picks = _by_coordinates(points[None, cloud], wanted, lowest_index_wins)[0]
            # The first point is picked again only when no distinct one is left.
            is_new = (picks > 0) | (torch.arange(wanted, device=points.device) == 0)
            samples[part] = torch.where(is_new, picks + cloud.start, -1)
    return samples


backend.register("furthest_point_sample", _by_coordinates)
backend.register("furthest_point_sample_with_dist", _by_distances)
backend.register("ragged_furthest_point_sample", _ragged)
