"""What the records make their samples from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Change = dict[int, Any]  # new arguments by position

WILD = math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9


def uniform(seed: int, low: float, high: float, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)


def changed(args: Sequence[Any], change: Change) -> tuple[Any, ...]:
    return tuple(change.get(i, arg) for i, arg in enumerate(args))
