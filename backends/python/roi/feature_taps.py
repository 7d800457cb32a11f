"""The pixels and bilinear weights that `rotated_feature_align` sums for each output pixel."""

from __future__ import annotations

from itertools import product

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def _sample_points(boxes: Tensor, scale: float, points: int) -> Tensor:
    """Returns each box's centre, then any corners, as (y, x) in a tensor (N, H, W, points, 2)."""
    scaled = boxes[..., :4] * scale
    if points == 1:
        return scaled[..., None, :2]
    cos, sin = boxes[..., 4:].cos(), boxes[..., 4:].sin()
    along = torch.cat([sin, cos], 3) * (scaled[..., 2:3] / 2)
    across = torch.cat([cos, -sin], 3) * (scaled[..., 3:4] / 2)
    steps = along + across, along - across, across - along, -along - across
    return torch.stack([scaled[..., :2], *(scaled[..., :2] + step for step in steps)], 3)


def forward(boxes: Tensor, scale: float, points: int) -> tuple[Tensor, Tensor]:
    """Returns indices and weights. A sample off the map reads the output's pixel with weight 0."""
    images, height, width, _ = boxes.shape
    positions = _sample_points(widened(boxes), scale, points)
    y, x = positions[..., 0], positions[..., 1]
    in_bounds = (y >= -1) & (y <= height) & (x >= -1) & (x <= width)
    own_pixel = torch.arange(height * width, device=boxes.device).view(height, width)
    own_pixel = own_pixel + torch.zeros_like(boxes[..., 0], dtype=torch.int64)
    indices, weights = [own_pixel], [torch.ones_like(own_pixel, dtype=y.dtype)]
    for i in range(points):
        rows, columns = _neighbours(y[..., i], height), _neighbours(x[..., i], width)
        for (row, a), (column, b) in product(rows, columns):
            indices.append(torch.where(in_bounds[..., i], row * width + column, own_pixel))
            weights.append(torch.where(in_bounds[..., i], a * b, 0))
    shape = images, height * width, 1 + 4 * points
    return torch.stack(indices, 3).reshape(shape).int(), torch.stack(weights, 3).reshape(shape)


def _neighbours(position: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    clamped = torch.where(position > 0, position, 0)
    # This uses `where` and not `clamp`, because a traced `side` is a tensor on the CPU.
    clamped = torch.where(clamped < side - 1, clamped, side - 1)
    fraction = clamped - clamped.floor()
    return [(clamped.long(), 1 - fraction), (clamped.ceil().long(), fraction)]


backend.register("feature_taps", forward)
