"""Sparse sum and mean pooling in plain PyTorch, as one gather per tap of the rulebook."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points.rows import with_spare_row
from cvops.backends.python.sparse.tables import NO_PAIR
from cvops.registry.tensors import widened


def _sum_pool(features: Tensor, table: Tensor, mean: bool) -> Tensor:
    rows, is_pair = with_spare_row(widened(features), 0), (table >= 0) & (table < features.shape[0])
    sources = torch.where(is_pair, table, features.shape[0]).long()
    sums = torch.where((table < NO_PAIR).any(1, keepdim=True), torch.nan, 0.0).to(rows.dtype)
    for tap in range(table.shape[1]):
        sums = sums + rows.index_select(0, sources[:, tap])
    if mean:
        sums = sums / is_pair.sum(1, keepdim=True).clamp(min=1).to(sums.dtype)
    return sums.to(features.dtype).contiguous()


backend.register("sparse_sum_pool", _sum_pool)
