"""Grouped sparse convolution in plain PyTorch, as one gather per tap of the rulebook."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points.rows import or_spare, with_spare_row
from cvops.backends.python.sparse.tables import NO_PAIR
from cvops.registry.tensors import widened


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> Tensor:
    (taps, width, outputs), count = weight.shape, features.shape[0]
    rows = with_spare_row(widened(features), 0).reshape(count + 1, groups, width)
    matrices = widened(weight).reshape(taps, width, groups, outputs // groups).transpose(1, 2)
    # ONNX Runtime may divide by zero in a batched product of no rows, so there is one spare result.
    table = with_spare_row(table, NO_PAIR)
    sources = or_spare(table, count)
    is_bad = (table < NO_PAIR).any(1)
    if indices is not None and expected_indices is not None:
        is_bad = is_bad | (indices != expected_indices).any()
    sums = torch.where(is_bad, torch.nan, 0.0).to(rows.dtype)[:, None, None]
    for tap in range(taps):
        gathered = rows.index_select(0, sources[:, tap])
        if width == 1:
            sums = sums + gathered * matrices[tap, :, 0]
        else:
            sums = sums + (gathered.transpose(0, 1) @ matrices[tap]).transpose(0, 1)
    sums = sums.flatten(1) if bias is None else sums.flatten(1) + widened(bias)
    sums = sums[:-1]
    return sums.to(features.dtype, copy=True, memory_format=torch.contiguous_format)


backend.register("sparse_grouped_conv", _convolve)
