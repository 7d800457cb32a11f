"""Gathering and interpolating points' features in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points.rows import with_spare_row
from cvops.registry.tensors import widened


def read_points(features: Tensor, indices: Tensor) -> Tensor:
    """Gathers (B, M, K, C) by indices (B, M, K), in at least float32. A bad index gives NaN."""
    batch, channels, count = features.shape
    table = widened(features).transpose(1, 2).reshape(batch * count, channels)
    table, indices = with_spare_row(table, torch.nan), indices.long()
    starts = torch.arange(batch, device=table.device)[:, None, None] * count
    rows = torch.where((indices >= 0) & (indices < count), indices + starts, batch * count)
    return table.index_select(0, rows.flatten()).view(*rows.shape, channels)


def _as_result(values: Tensor, features: Tensor) -> Tensor:
    return values.transpose(1, 2).to(features.dtype).clone(memory_format=torch.contiguous_format)


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    return _as_result(read_points(features, indices[..., None])[:, :, 0], features)


def _interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    values = read_points(features, indices)
    return _as_result((values * weight.to(values.dtype)[..., None]).sum(2), features)


backend.register("gather_points", _gather)
backend.register("three_interpolate", _interpolate)
