"""Bird's-eye pooling in plain PyTorch. Unlike the native kernels, it stores the (P, C) products."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def _is_below(indices: Tensor, count: int) -> Tensor:
    return (indices >= 0) & (indices < count)


def _select(table: Tensor, indices: Tensor, is_read: Tensor) -> Tensor:
    """Returns `table[indices]`, with zeros where `is_read` is false, even for a table of NaN."""
    padded = torch.cat([table, table.new_zeros(1, table.shape[1])])
    return padded.index_select(0, torch.where(is_read, indices, table.shape[0]))


def _pool(
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
) -> Tensor:
    pixels, channels = math.prod(features.shape[:-1]), features.shape[-1]
    rows = widened(features).reshape(pixels, channels)
    scores = depth.to(rows.dtype).reshape(depth.numel(), 1)
    row_ids, score_ids, cells = (x.long() for x in (feature_indices, depth_indices, cell_indices))
    is_kept = _is_below(cells, num_cells)
    is_valid = _is_below(row_ids, pixels) & _is_below(score_ids, depth.numel())
    is_read = is_kept & is_valid
    # An invalid index makes its cell NaN, since raising would have to synchronise.
    weights = torch.where(is_valid[:, None], _select(scores, score_ids, is_read), torch.nan)
    # Dropped points go to a spare cell after the last.
    targets = torch.where(is_kept, cells, num_cells)[:, None].expand(-1, channels)
    sums = rows.new_zeros(num_cells + 1, channels).scatter_add(
        0, targets, _select(rows, row_ids, is_read) * weights
    )
    return sums[:-1].to(features.dtype, copy=True, memory_format=torch.contiguous_format)


backend.register("bev_pool", _pool)
