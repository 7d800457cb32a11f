from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random

import torch

from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    flag,
    length,
    uniform,
)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int] = (2, 3, 9, 10)
    up: int = 2
    padding: tuple[int, int, int, int] = (9, 8, 9, 8)
    is_square: bool = False
    plain: bool = False  # no bias or clamp, and not flipped


def _arguments(case: Case) -> Args:
    """Values have few bits, so that every backend finds the same side of each kink."""
    input, bias = (
        (uniform(i, -8, 8, *x).floor() + 0.5) / 8
        for i, x in enumerate((case.shape, case.shape[1:2]))
    )
    first = (uniform(2, -4, 6, 6 * case.up).floor() + 0.5) / 8
    second = uniform(3, -0.3, 0.5, *[12] * (1 + case.is_square))
    addend, clamp = (
        (None, math.inf) if case.plain or 0 in case.shape[2:] else (bias + 1 / 32, 1.2345)
    )
    return input, first, second, addend, case.padding, 0.5, 0.3, clamp, not case.plain


def _draw(random: Random) -> Case:
    shape = length(random, 2), length(random, 4), length(random, 40) + 8, length(random, 70) + 8
    up, (left, top) = random.choice([2, 4]), (random.randint(-5, 12) for _ in range(2))
    return Case(
        shape, up, (left, random.randint(11, 14), top, 11), up == 2 and flag(random), flag(random)
    )


_FOUR = Case((1, 2, 37, 40), 4, (-6, -9, -5, 7))

record = record_of(
    "filtered_lrelu",
    _arguments,
    Cases(
        {
            "one tile": Case(),
            "tiles": Case((1, 2, 70, 270), padding=(10, 9, 11, 8), plain=True),
            "by four": _FOUR,
            "by four, shifted": replace(_FOUR, padding=(3, 0, 4, 1), plain=True),
            "square": Case((2, 1, 35, 62), padding=(11, 10, 10, 11), is_square=True),
        },
        {
            "small": Case((2, 2, 4, 5), padding=(9, 9, 9, 9)),
            "larger": Case((3, 4, 6, 7), padding=(9, 9, 9, 9)),
        },
        {
            "no images": Case((0, 3, 9, 9)),
            "no channels": Case((2, 0, 9, 9)),
            "no rows": Case((2, 3, 0, 9), padding=(12,) * 4),
        },
        {
            "planes": Case((1, LONG // 8, 3, 3)),
            "rows": Case((1, 1, LONG // 4, 3)),
            "columns": Case((1, 1, 3, LONG // 4)),
            "margin": Case((1, 1, 3, 3), padding=(2**12, 0, 9, 9)),
        },
        _draw,
    ),
    {
        r"filter_up and filter_down have shapes \(\(5,\), \(12,\)\)": {1: torch.ones(5)},
        r"bias has shape \(3,\); expected \(C=2\)": {3: torch.ones(3)},
        "the result's size would be": {4: (0, 0, 0, 0)},
        "gain, slope and clamp are 0.0": {5: 0.0},
    },
    batched=("input",),
)
