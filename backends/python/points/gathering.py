"""Gathering and interpolating points' features in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._rows import weighted_rows
from cvops.backends.python.points.rows import or_spare
from cvops.registry.tensors import widened


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Gathers (B, C, M) from (B, C, N) by indices (B, M). A bad index gives NaN."""
    batch, channels, count = features.shape
    table = widened(features)
    table = torch.cat([table, table.new_full((batch, channels, 1), torch.nan)], 2)
    return table.gather(2, or_spare(indices, count)[:, None].expand(-1, channels, -1))


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    return gather_points(features, indices).to(features.dtype).contiguous()


def _interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    batch, channels, count = features.shape
    table = widened(features).transpose(1, 2).reshape(batch * count, channels)
    indices = indices.long()
    is_valid = (indices >= 0) & (indices < count)
    rows = indices + torch.arange(batch, device=table.device)[:, None, None] * count
    # A bad index gives NaN.
    weight = weight.to(table.dtype) * torch.where(is_valid, 1.0, torch.nan).to(table.dtype)
    sums = weighted_rows(table, rows[..., None], weight[..., None], is_valid[..., None])
    return sums.transpose(1, 2).to(features.dtype).clone(memory_format=torch.contiguous_format)


backend.register("gather_points", _gather)
backend.register("three_interpolate", _interpolate)
