"""Gathering and reducing rows in plain PyTorch. Invalid indices go to an extra, spare row."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._wide import sum_groups
from cvops.registry.tensors import widened


def with_spare_row(rows: Tensor, value: float) -> Tensor:
    return torch.cat([rows, rows.new_full((1, rows.shape[1]), value)])


def or_spare(indices: Tensor, count: int) -> Tensor:
    """Sends every index outside [0, count) to the row that `with_spare_row` appends."""
    indices = indices.long()
    return torch.where((indices >= 0) & (indices < count), indices, count)


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    table = with_spare_row(widened(features), 0)
    return table.index_select(0, or_spare(indices, features.shape[0])).to(features.dtype)


def _maxima(rows: Tensor, groups_by_channel: Tensor, shape: tuple[int, int]) -> Tensor:
    """Gathers each maximum from the first row with it, so that row gets the whole gradient."""
    values, count = rows.detach(), rows.shape[0]
    without_nan = torch.where(values.isnan(), -torch.inf, values)
    maxima = values.new_full(shape, -torch.inf).scatter_reduce(
        0, groups_by_channel, without_nan, "amax"
    )
    row_ids = torch.arange(count, device=rows.device)[:, None]
    attaining = torch.where(values == maxima.gather(0, groups_by_channel), row_ids, count)
    ranks = torch.where(values.isnan(), row_ids - count, attaining)  # a NaN comes before any number
    winners = (groups_by_channel.new_zeros(shape) + count).scatter_reduce(
        0, groups_by_channel, ranks, "amin"
    )
    winners = torch.where(winners < 0, winners + count, winners)
    return with_spare_row(rows, -torch.inf).gather(0, winners[:-1])


def _reduce(features: Tensor, groups: Tensor, counts: Tensor, reduce_type: str) -> Tensor:
    rows, shape = widened(features), (counts.shape[0] + 1, features.shape[1])
    groups_by_channel = or_spare(groups, counts.shape[0])[:, None].expand(-1, shape[1])
    if reduce_type == "max":
        reduced = _maxima(rows, groups_by_channel, shape)
    elif reduce_type == "max_or_zero":
        reduced = _maxima(rows, groups_by_channel, shape)
        reduced = torch.where(reduced == -torch.inf, 0, reduced)
    else:
        divisors = torch.where(counts > 0, counts, 1)[:, None] if reduce_type == "mean" else None
        reduced = sum_groups(rows, groups_by_channel, counts.shape[0], divisors)
    return reduced.to(features.dtype, copy=True, memory_format=torch.contiguous_format)


backend.register("gather_rows", _gather)
backend.register("reduce_rows", _reduce)
