from __future__ import annotations

from random import Random
from typing import NamedTuple

import torch

from cvops import connected_components
from cvops.testing.record import OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    drawn,
    extremes,
    length,
    mistakes,
    samples,
    uniform,
)


class Case(NamedTuple):
    """Components are largest and most tangled near a density of 0.4, or 0.6 without corners."""

    shape: tuple[int, ...]
    density: float = 0.4
    connectivity: int = 8
    dtype: torch.dtype = torch.bool


def _arguments(case: Case) -> Args:
    is_set = uniform(0, 0, 1, *case.shape) < case.density
    values = uniform(1, 1, 256, *case.shape).long()
    return (is_set * values).to(case.dtype), case.connectivity


# The kernels pack a row into words of 32 pixels, eight at a time.
_CASES = {
    "a partial word": Case((3, 9, 13)),
    "whole words": Case((2, 1, 40, 64), dtype=torch.uint8),
    "no corners": Case((2, 50, 101), 0.6, 4, torch.int8),
    "long runs": Case((2, 30, 133), 0.97, 4, torch.int64),
    "one column": Case((2, 20, 1), 0.7),
    "solid": Case((3, 70, 96), 1),
}
_SMOOTH = {"small": Case((2, 5, 7)), "larger": Case((3, 6, 9))}
_EMPTY = {"no masks": Case((0, 3, 4)), "no rows": Case((2, 0, 4)), "no columns": Case((2, 3, 0))}
_EXTREME = {
    "masks": Case((LONG, 2, 3)),
    "rows": Case((1, LONG, 3), 0.9),
    "columns": Case((1, 3, LONG), 0.9),
    "one large mask": Case((1, 400, 500), 0.42),
}


def _draw_case(random: Random) -> Case:
    shape = length(random, 3, 0), length(random, 40), length(random, 140)
    return Case(shape, random.choice([0.1, 0.4, 0.6, 0.95]), random.choice([4, 8]))


record = OpRecord(
    "connected_components",
    connected_components,
    samples(_CASES, _arguments),
    samples(_SMOOTH, _arguments),
    samples(_EMPTY, _arguments),
    lambda: mistakes(
        _arguments(_SMOOTH["small"]),
        {
            "masks has dtype torch.float32; expected torch.bool": {0: torch.ones(2, 3)},
            r"masks has shape \(3,\); expected \(..., H, W\)": {0: torch.ones(3).bool()},
            "connectivity is 6; expected 4 or 8": {1: 6},
        },
    ),
    features=(),
    draw=drawn(_draw_case, _arguments),
    batched=("masks",),
    extreme=extremes(_EXTREME, _arguments),
    has_onnx_form=False,
)
