from __future__ import annotations

import math
from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from cvops import bev_pool
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import LONG, Args, flag, length, uniform


class Case(NamedTuple):
    pixels: tuple[int, ...] = (2, 3)
    channels: int = 4
    scores: tuple[int, ...] = (2, 4, 3)
    points: int = 20
    cells: int = 5
    is_sorted: bool = False
    index_dtype: torch.dtype = torch.int32


def _arguments(case: Case) -> Args:
    """Indices repeat, and a few points lie outside the grid on either side."""

    def indices(seed: int, low: float, high: float) -> Tensor:
        return uniform(seed, low, high, case.points).floor().to(case.index_dtype)

    cells = indices(2, -0.05 * case.cells - 0.2, 1.05 * case.cells + 0.2)
    return (
        uniform(0, -1, 1, *case.pixels, case.channels),
        uniform(1, -1, 1, *case.scores),
        indices(3, 0, math.prod(case.pixels)),
        indices(4, 0, math.prod(case.scores)),
        cells.sort()[0] if case.is_sorted else cells,
        case.cells,
    )


def _draw(random: Random) -> Case:
    return Case(
        (length(random, 3), length(random, 40)),
        length(random, 140),
        (length(random, 500),),
        length(random, 2000, 0),
        length(random, 300, 0),
        flag(random),
        random.choice([torch.int32, torch.int64]),
    )


_CASES = Cases(
    every={
        **{f"{count} channels": Case(channels=count) for count in (1, 7, 24, 48, 64, 80, 131)},
        "one of everything": Case((1,), 1, (1,), 1, 1),
        "sorted": Case((6, 4, 11), 32, (6, 9, 4, 11), 1500, 400, True, torch.int64),
        "mostly empty": Case(cells=3000),
        "crowded": Case((3,), 8, (700,), 1500, 2),
        "crowded and odd": Case((5,), 3, (700,), 1024, 4, True),
        "several threads": Case((300,), 20, (5000,), 9000, 200),
    },
    smooth={"small": Case((2, 3), 2, (2, 4), 9, 3), "larger": Case((3, 2), 3, (3, 5), 12, 4)},
    empty={
        "no points": Case(points=0),
        "no cells": Case(cells=0),
        "no channels": Case(channels=0),
        "no images": Case((0, 3), scores=(0, 4, 3), points=0),
    },
    extreme={
        "pixels": Case(pixels=(LONG,)),
        "channels": Case(channels=LONG),
        "scores": Case(scores=(LONG,)),
        "cells": Case(cells=LONG),
        "one cell": Case(points=LONG, cells=1),
        "points": Case((LONG,), 4, (LONG,), 10 * LONG, LONG),
    },
    draw=_draw,
)

record = record_of(
    "bev_pool",
    _arguments,
    _CASES,
    {
        r"features has shape \(6,\); expected \(\.\.\., C\)": {0: torch.ones(6)},
        "depth has dtype torch.int64": {1: torch.ones(8, dtype=torch.int64)},
        "feature_indices has dtype torch.float32": {2: torch.zeros(9)},
        r"depth_indices has shape \(8,\); expected \(P=9\)": {3: torch.arange(8)},
        r"cell_indices has shape \(9, 1\); expected \(P=9\)": {4: torch.arange(9)[:, None]},
        "num_cells is -1; expected 0 to": {5: -1},
    },
    bad_values={
        "feature_indices has values from 6 to 6; expected 0 to 5": {2: torch.full((9,), 6)},
        "feature_indices has values from 4294967296": {2: torch.full((9,), 2**32)},
        "depth_indices has values from -1 to -1; expected 0 to 7": {3: torch.full((9,), -1)},
    },
)
record = replace(record, function=bev_pool)
