"""Sparse convolution and pooling in plain PyTorch, as one gather per tap of the rulebook."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points.rows import with_spare_row
from cvops.backends.python.sparse.tables import NO_PAIR, keys_of
from cvops.registry.tensors import widened


def _by_tap(features: Tensor, table: Tensor, otherwise: float = 0) -> Iterator[Tensor]:
    """Yields for each tap the input row of every output, or `otherwise` where there is none."""
    rows, count = with_spare_row(widened(features), otherwise), features.shape[0]
    sources = torch.where((table >= 0) & (table < count), table, count).long()
    return (rows.index_select(0, sources[:, tap]) for tap in range(table.shape[1]))


def _nan_if(is_bad: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_bad, torch.nan, 0.0).to(dtype)


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
) -> Tensor:
    weight = widened(weight)
    sums = _nan_if((table < NO_PAIR).any(1, keepdim=True), weight.dtype)
    for tap, rows in enumerate(_by_tap(features, table)):
        sums = sums + rows @ weight[tap]
    return (sums if bias is None else sums + widened(bias)).to(features.dtype).contiguous()


def _convolve_on_sites(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> Tensor:
    result = _convolve(features, weight, bias, table, order, symmetric)
    if indices is None or expected_indices is None:
        return result
    return result + _nan_if((indices != expected_indices).any(), result.dtype)


def _pool(floor: float, features: Tensor, table: Tensor) -> Tensor:
    taps = list(_by_tap(features, table, -torch.inf))
    maxima = torch.full_like(taps[0], floor)
    for rows in taps:
        maxima = torch.maximum(maxima, rows.detach())
    has_pairs = ((table >= 0) & (table < features.shape[0])).any(1, keepdim=True)
    result = torch.where(has_pairs, maxima, 0)
    for rows in taps:  # each term is zero, but gives every maximal input the whole gradient
        winners = torch.where(((rows == maxima) & rows.isfinite()) | rows.isnan(), rows, 0)
        result = result + (winners - winners.detach())
    result = result + _nan_if((table < NO_PAIR).any(1, keepdim=True), result.dtype)
    return result.to(features.dtype).contiguous()


def _to_dense(
    features: Tensor, indices: Tensor, batch: int, shape: Sequence[int], channels_first: bool
) -> Tensor:
    columns = [indices[:, i].long().clamp(0, size - 1) for i, size in enumerate((batch, *shape))]
    nearest = keys_of(torch.stack(columns, 1), batch, shape)
    is_bad = keys_of(indices, batch, shape)[:, None] < 0
    rows = torch.where(is_bad, torch.nan, widened(features))
    # Row 0 is a dummy that is sliced off. It takes the rows of an empty batch, which has no nearest
    # cell.
    cells = rows.new_zeros(1 + batch * math.prod(shape), rows.shape[1])
    cells = cells.scatter_add(0, (nearest + 1)[:, None].expand_as(rows), rows)[1:]
    grid = cells.view(batch, *shape, rows.shape[1])
    grid = grid.movedim(len(shape) + 1, 1) if channels_first else grid
    return grid.to(features.dtype, copy=True, memory_format=torch.contiguous_format)


backend.register("sparse_conv", _convolve)
backend.register("sparse_conv_on_sites", _convolve_on_sites)
backend.register("sparse_maximum", partial(_pool, -torch.inf))
backend.register("sparse_max_pool", partial(_pool, 0.0))
backend.register("sparse_to_dense", _to_dense)
