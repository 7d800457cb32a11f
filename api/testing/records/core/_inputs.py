"""What the records make their samples from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from random import Random
from typing import Any

import torch
from torch import Tensor

from cvops.testing.record import Beyond, Invalid, Sample

Args = tuple[Any, ...]
Change = dict[int, Any]  # new arguments by position

WILD = math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9
# An axis that overflows 16 bits, and the last axis of a CUDA grid.
LONG = 70_001

# Added to every seed, so that each drawn sample has values of its own.
_drawn_seed = ContextVar("drawn_seed", default=0)


def uniform(seed: int, low: float, high: float, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed + _drawn_seed.get())
    return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)


def start_with_wild(view: Tensor) -> None:
    """Overwrites the first elements with as many of `WILD` as fit."""
    view[: len(WILD)] = torch.tensor(WILD[: len(view)])


def made_wild(values: Tensor, seed: int) -> Tensor:
    """Some become non-finite or huge; the rest whole, which puts samples on pixels and limits."""
    special = values.new_tensor([math.nan, math.inf, -math.inf, 1e30, -1e30, 6e4, -6e4])
    choice = uniform(seed, 0, 8 * len(special), *values.shape).long()
    return torch.where(choice < len(special), special[choice % len(special)], values.round())


def channels_last(maps: Tensor) -> Tensor:
    return maps.movedim(1, -1).contiguous().movedim(-1, 1)


def samples(
    cases: Mapping[str, Any], arguments: Callable[[Any], Args]
) -> Callable[[], list[Sample]]:
    return lambda: [Sample(name, arguments(case)) for name, case in cases.items()]


def extremes(
    cases: Mapping[str, Any], arguments: Callable[[Any], Args]
) -> Callable[[], Iterator[Sample]]:
    """One at a time, as they are large. A name that starts with "beyond" marks a `Beyond`."""
    return lambda: (
        (Beyond if name.startswith("beyond") else Sample)(name, arguments(case))
        for name, case in cases.items()
    )


def random_maps(*channels: int, sides: tuple[int, ...] = (5, 6)) -> Callable[[int], Args]:
    """A layer's inputs."""
    return lambda count: tuple(torch.randn(count, each, *sides) for each in channels)


def drawn(
    draw_case: Callable[[Random], Any], arguments: Callable[[Any], Args]
) -> Callable[[Random], Args]:
    def draw(random: Random) -> Args:
        token = _drawn_seed.set(random.randrange(2**30))
        try:
            return arguments(draw_case(random))
        finally:
            _drawn_seed.reset(token)

    return draw


def length(random: Random, highest: int, lowest: int = 1) -> int:
    """Often tiny, and often at or beside a multiple of a vector's width."""
    kind = random.randrange(3)
    if kind == 2 and highest >= 8:
        wanted = 8 * random.randint(1, highest // 8) + random.choice([0, 0, -1, 1])
        return max(lowest, min(highest, wanted))
    return random.randint(lowest, highest if kind else min(highest, lowest + 3))


def flag(random: Random) -> bool:
    return random.choice([False, True])


def mistakes(args: Args, changes: Mapping[str, Change]) -> list[Invalid]:
    """Each change is named by the pattern of its error."""
    return [Invalid(text, changed(args, change), text) for text, change in changes.items()]


def changed(args: Sequence[Any], change: Change) -> tuple[Any, ...]:
    return tuple(change.get(i, arg) for i, arg in enumerate(args))
