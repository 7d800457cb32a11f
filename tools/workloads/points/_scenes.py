"""Generated scans: rooms seen from within, and streets seen by a spinning lidar."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops import furthest_point_sample


def _ray_lengths(directions: Tensor, half_sides: list[float]) -> Tensor:
    """Returns the distance at which each ray from the centre of a box reaches its surface."""
    return (torch.tensor(half_sides) / directions.abs()).amin(1)


def room(count: int) -> Tensor:
    """Returns points on the walls, floor and ceiling, and on nearer patches as furniture."""
    directions = torch.nn.functional.normalize(torch.randn(count, 3))
    is_furniture = (directions @ (4 * torch.randn(3, 2))).sin().amin(1) > 0.4
    ranges = torch.where(
        is_furniture,
        _ray_lengths(directions, [2, 1.5, 0.6]),
        _ray_lengths(directions, [4, 3.5, 1.3]),
    )
    return directions * (ranges + 0.005 * torch.randn(count))[:, None]


def street(count: int, columns: int = 3) -> Tensor:
    """Returns a 64-beam scan, whose rays hit the road, a wall, or the obstacle in their sector."""
    azimuth = 2 * math.pi * torch.rand(count)
    elevation = torch.linspace(-0.42, 0.03, 64)[torch.randint(64, (count,))]
    directions = torch.stack(
        [azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], 1
    )
    obstacles = (5 + 80 * torch.rand(90))[(azimuth * 14).long()]
    ranges = _ray_lengths(directions, [60, 20, 1.7]).minimum(obstacles) + 0.02 * torch.randn(count)
    return torch.cat([directions * ranges[:, None], torch.rand(count, columns - 3)], 1)


def rooms(batch: int, count: int) -> Tensor:
    return torch.stack([room(count) for _ in range(batch)])


def streets(batch: int, count: int) -> Tensor:
    return torch.stack([street(count) for _ in range(batch)])


def subsample(clouds: Tensor, count: int) -> Tensor:
    """Returns the points that farthest point sampling in an earlier layer would keep."""
    return clouds.take_along_dim(furthest_point_sample(clouds, count).long()[..., None], 1)
