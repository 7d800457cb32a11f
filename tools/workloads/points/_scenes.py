"""Generated scans: rooms seen from within, and streets seen by a spinning lidar."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops import furthest_point_sample


def _exits(directions: Tensor, half_sides: list[float]) -> Tensor:
    """How far rays from the middle of a box go."""
    return (torch.tensor(half_sides) / directions.abs()).amin(1)


def room(count: int) -> Tensor:
    """Walls, floor and ceiling, and nearer surfaces in patches."""
    directions = torch.nn.functional.normalize(torch.randn(count, 3))
    is_furniture = (directions @ (4 * torch.randn(3, 2))).sin().amin(1) > 0.4
    ranges = torch.where(
        is_furniture, _exits(directions, [2, 1.5, 0.6]), _exits(directions, [4, 3.5, 1.3])
    )
    return directions * (ranges + 0.005 * torch.randn(count))[:, None]


def street(count: int, columns: int = 3) -> Tensor:
    """Sixty-four beams, which end on the road, on things in sectors, or on walls."""
    turn = 2 * math.pi * torch.rand(count)
    tilt = torch.linspace(-0.42, 0.03, 64)[torch.randint(64, (count,))]
    directions = torch.stack([turn.cos() * tilt.cos(), turn.sin() * tilt.cos(), tilt.sin()], 1)
    things = (5 + 80 * torch.rand(90))[(turn * 14).long()]
    ranges = _exits(directions, [60, 20, 1.7]).minimum(things) + 0.02 * torch.randn(count)
    return torch.cat([directions * ranges[:, None], torch.rand(count, columns - 3)], 1)


def rooms(batch: int, count: int) -> Tensor:
    return torch.stack([room(count) for _ in range(batch)])


def streets(batch: int, count: int) -> Tensor:
    return torch.stack([street(count) for _ in range(batch)])


def spread(clouds: Tensor, count: int) -> Tensor:
    """What an earlier layer would keep."""
    return clouds.take_along_dim(furthest_point_sample(clouds, count).long()[..., None], 1)
