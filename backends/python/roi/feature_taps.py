from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.registry.tensors import widened


def _places(boxes: Tensor, scale: float, points: int) -> Tensor:
    """(N, H * W, points, 2) as (y, x)."""
    scaled = boxes[..., :4] * scale
    if points == 1:
        return scaled[:, :, None, :2]
    cos, sin = boxes[..., 4:].cos(), boxes[..., 4:].sin()
    along = torch.cat([sin, cos], 2) * (scaled[..., 2:3] / 2)
    across = torch.cat([cos, -sin], 2) * (scaled[..., 3:4] / 2)
    steps = torch.zeros_like(along), along + across, along - across, across - along, -along - across
    return scaled[:, :, None, :2] + torch.stack(steps, 2)


def forward(boxes: Tensor, scale: float, points: int) -> tuple[Tensor, Tensor]:
    """A sample outside the map reads its own pixel with no weight."""
    images, height, width, _ = boxes.shape
    places = _places(widened(boxes).reshape(images, height * width, 5), scale, points)
    own = torch.arange(height * width, device=boxes.device)[:, None].expand(images, -1, 1)
    pixels, shares, is_inside = [], [], []
    for place, side in zip(places.unbind(3), (height, width)):
        clamped = torch.where(place > 0, place, 0).clamp(max=side - 1)
        share = clamped - clamped.floor()
        pixels.append(torch.stack([clamped, clamped.ceil()], 3).long())
        shares.append(torch.stack([1 - share, share], 3))
        is_inside.append((place >= -1) & (place <= side))
    counts = (is_inside[0] & is_inside[1])[..., None, None]
    indices = pixels[0][..., None] * width + pixels[1][..., None, :]
    shape = images, height * width, 4 * points
    indices = torch.where(counts, indices, own[..., None, None]).reshape(shape)
    weights = torch.where(counts, shares[0][..., None] * shares[1][..., None, :], 0).reshape(shape)
    ones = torch.ones_like(weights[..., :1])
    return torch.cat([own, indices], 2).int(), torch.cat([ones, weights], 2)


backend.register("feature_taps", forward)
