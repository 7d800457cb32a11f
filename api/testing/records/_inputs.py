"""What the records make their samples from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.testing.record import Invalid, Sample

Args = tuple[Any, ...]
Change = dict[int, Any]  # new arguments by position

WILD = math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9


def uniform(seed: int, low: float, high: float, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)


def channels_last(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)


def samples(
    cases: Mapping[str, Any], arguments: Callable[[Any], Args]
) -> Callable[[], list[Sample]]:
    return lambda: [Sample(name, arguments(case)) for name, case in cases.items()]


def mistakes(args: Args, changes: Mapping[str, Change]) -> list[Invalid]:
    """Each change is named by the pattern of its error."""
    return [Invalid(text, changed(args, change), text) for text, change in changes.items()]


def changed(args: Sequence[Any], change: Change) -> tuple[Any, ...]:
    return tuple(change.get(i, arg) for i, arg in enumerate(args))
