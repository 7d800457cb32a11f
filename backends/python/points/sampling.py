"""Farthest point sampling in plain PyTorch, one pick at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import cloud_slices, squared_distances
from cvops.registry.tensors import widened


def _tie_order(count: int, device: torch.device) -> Tensor:
    """Returns mmcv's order among ties: by the index's reversed low bits, and then by the index."""
    indices = torch.arange(count, device=device)
    ranks = torch.zeros_like(indices)
    for bit in range(min(count, 1024).bit_length() - 1):
        ranks = 2 * ranks + indices // 2**bit % 2
    return ranks.sort(stable=True, dim=0)[1]


def _sample(
    nearest: Tensor,
    count: int,
    distances_from: Callable[[Tensor], Tensor],
    lowest_index_wins: bool = False,
) -> Tensor:
    """`nearest` (B, N) is each point's distance before the first pick."""
    picks = [nearest.new_zeros(len(nearest), dtype=torch.int64)]
    if nearest.numel() == 0 or count == 0:
        return nearest.new_zeros(len(nearest), count, dtype=torch.int32)
    order = _tie_order(nearest.shape[1], nearest.device)
    if lowest_index_wins:
        order = order.sort()[0]
    for _ in range(count - 1):
        distances = distances_from(picks[-1])
        nearest = torch.where(distances < nearest, distances, nearest)
        picks.append(order[nearest[:, order].argmax(1)])
    return torch.stack(picks, 1).int()


def _by_coordinates(points: Tensor, count: int, lowest_index_wins: bool = False) -> Tensor:
    points, clouds = widened(points), torch.arange(len(points), device=points.device)
    nearest = points.new_zeros(points.shape[:2]).masked_fill(points.isfinite().all(2), torch.inf)
    return _sample(
        nearest,
        count,
        lambda pick: squared_distances(points, points[clouds, pick, None])[:, 0],
        lowest_index_wins,
    )


def _by_distances(distances: Tensor, count: int) -> Tensor:
    clouds = torch.arange(len(distances), device=distances.device)
    nearest = distances.new_full(distances.shape[:2], torch.inf)
    return _sample(nearest, count, lambda pick: distances[clouds, pick])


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
