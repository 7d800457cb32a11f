"""Deformable aggregation, as deformable attention with a level for each camera and level."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.attention.multi_scale_deform_attn import forward as attend


def _aggregate(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, pixels, channels = value.shape
    _, queries, points, cameras, levels, groups = weights.shape
    locations = locations.to(torch.promote_types(value.dtype, torch.float32))
    is_seen = ((locations > 0) & (locations < 1)).all(-1, keepdim=True)
    locations = torch.where(is_seen, locations, -2)  # That is off every map.
    # The locations get one head, which is broadcast over the groups.
    locations = locations.transpose(2, 3)[:, :, :, None].expand(-1, -1, -1, levels, -1, -1)
    return attend(
        value.reshape(batch, pixels, groups, channels // groups),
        shapes.long().reshape(cameras * levels, 2),
        starts.long().reshape(cameras * levels),
        locations.reshape(batch, queries, 1, cameras * levels, points, 2),
        weights.reshape(batch, queries, points, cameras * levels, groups).permute(0, 1, 4, 3, 2),
    )


backend.register("deformable_aggregation", _aggregate)
