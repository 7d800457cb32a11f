from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points.rows import with_spare_row
from cvops.backends.python.sparse.tables import NO_PAIR, keys_of
from cvops.registry.tensors import widened


def _by_tap(features: Tensor, table: Tensor) -> Iterator[Tensor]:
    """Each output's input row, or zeros."""
    rows, count = with_spare_row(widened(features), 0), features.shape[0]
    sources = torch.where((table >= 0) & (table < count), table, count).long()
    return (rows.index_select(0, sources[:, tap]) for tap in range(table.shape[1]))


def _convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor, *_: Any
) -> Tensor:
    weight = widened(weight)
    sums = torch.where((table < NO_PAIR).any(1, keepdim=True), torch.nan, 0.0).to(weight.dtype)
    for tap, rows in enumerate(_by_tap(features, table)):
        sums = sums + rows @ weight[tap]
    return (sums if bias is None else sums + widened(bias)).to(features.dtype).contiguous()


def _pool(features: Tensor, table: Tensor) -> Tensor:
    taps = list(_by_tap(features, table))
    maxima = torch.zeros_like(taps[0])
    for rows in taps:
        maxima = torch.where(rows > maxima, rows.detach(), maxima)
    result = maxima
    for rows in taps:  # adds zeros, through which every winner gets the whole gradient
        winners = torch.where((rows == maxima) & (rows < torch.inf), rows, 0)
        result = result + (winners - winners.detach())
    return result.to(features.dtype).contiguous()


def _to_dense(
    features: Tensor, indices: Tensor, batch: int, shape: Sequence[int], channels_first: bool
) -> Tensor:
    keys, count = keys_of(indices, batch, shape), indices.shape[0]
    owners = keys.new_zeros(1 + batch * math.prod(shape)) + count
    owners = owners.scatter_reduce(0, keys + 1, torch.arange(count, device=keys.device), "amin")
    cells = with_spare_row(features, 0).index_select(0, owners[1:])
    grid = cells.view(batch, *shape, features.shape[1])
    return (
        grid.movedim(len(shape) + 1, 1).clone(memory_format=torch.contiguous_format)
        if channels_first
        else grid
    )


backend.register("sparse_conv", _convolve)
backend.register("sparse_max_pool", _pool)
backend.register("sparse_to_dense", _to_dense)
