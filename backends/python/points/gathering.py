from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.points._search import working


def _read(features: Tensor, indices: Tensor) -> Tensor:
    """In the dtype in which gradients are summed. A bad index gives NaN."""
    batch, channels, count = features.shape
    table = working(features)
    table = torch.cat([table, table.new_full((batch, channels, 1), torch.nan)], 2)
    indices = indices.long()
    places = torch.where((indices >= 0) & (indices < count), indices, count)
    return table.gather(2, places[:, None].expand(-1, channels, -1))


def _gather(features: Tensor, indices: Tensor) -> Tensor:
    return _read(features, indices).to(features.dtype).contiguous()


def _interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    batch, points, terms = indices.shape
    values = _read(features, indices.reshape(batch, points * terms))
    values = values.reshape(batch, features.shape[1], points, terms)
    return (values * weight.to(values.dtype)[:, None]).sum(3).to(features.dtype).contiguous()


backend.register("gather_points", _gather)
backend.register("three_interpolate", _interpolate)
