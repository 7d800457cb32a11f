from __future__ import annotations

from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch

from cvops import deformable_aggregation
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import LONG, Args, flag, length, made_wild, uniform


class Case(NamedTuple):
    batch: int = 2
    queries: int = 3
    points: int = 4
    cameras: int = 2
    levels: tuple[tuple[int, int], ...] = ((4, 8), (2, 4))
    groups: int = 2
    group_channels: int = 4
    is_wild: bool = False
    index_dtype: torch.dtype = torch.int64


def _arguments(case: Case) -> Args:
    """Every other camera has its maps transposed, and about a third of the points are unseen.

    The locations are odd multiples of 1/128. Those are exact in 16 bits, and lie on no pixel's
    centre in a map whose sides are below 64.
    """
    table = torch.tensor(case.levels, dtype=torch.int64).view(-1, 2)
    shapes = torch.stack([table, table.flip(1)])[torch.arange(case.cameras) % 2]
    areas = shapes.prod(2)
    starts = areas.flatten().cumsum(0).view_as(areas) - areas
    places = case.batch, case.queries, case.points, case.cameras
    steps = uniform(0, -7, 71, *places, 2)
    locations = (made_wild(steps, 1) if case.is_wild else steps.floor() + 0.5) / 64
    scale = max(case.points * areas.numel(), 1) ** -0.5
    return (
        uniform(2, -1, 1, case.batch, int(areas.sum()), case.groups * case.group_channels),
        shapes.to(case.index_dtype),
        starts.to(case.index_dtype),
        locations,
        uniform(3, -scale, scale, *places, len(case.levels), case.groups),
    )


def _draw(random: Random) -> Case:
    return Case(
        length(random, 2),
        length(random, 40, 0),
        length(random, 20),
        length(random, 6),
        tuple((length(random, 20, 0), length(random, 20)) for _ in range(length(random, 4))),
        length(random, 8),
        length(random, 40),
        flag(random),
    )


_TINY = Case(1, 1, 2, 1, ((2, 2),), 1, 2)
_CASES = Cases(
    every={
        **{f"groups of {d}": Case(groups=3, group_channels=d) for d in (1, 7, 24, 35, 140)},
        "one group": Case(groups=1, index_dtype=torch.int32),
        "many groups": Case(groups=37, group_channels=2),
        "thin and empty levels": Case(levels=((1, 9), (0, 3), (7, 1), (2, 0), (1, 1))),
        "many points": Case(queries=2, points=150, cameras=4),
        "many odd points": Case(queries=2, points=101, cameras=3, group_channels=3),
        "unequal parts": Case(queries=1, points=193, cameras=4, group_channels=3),
        "six cameras": Case(1, 8, 13, 6, ((8, 22), (4, 11), (2, 6), (1, 3)), 8, 32),
        "wild locations": Case(queries=30, is_wild=True),
        "many wild locations": Case(queries=100, is_wild=True),
    },
    smooth={
        "small": Case(2, 3, 2, 2, ((3, 2), (2, 1)), 2, 2),
        "larger": Case(3, 4, 2, 2, ((3, 3), (2, 2)), 2, 2),
    },
    empty={
        "no images": Case(batch=0),
        "no queries": Case(queries=0),
        "no points": Case(points=0),
        "no cameras": Case(cameras=0),
        "no levels": Case(levels=()),
        "no pixels": Case(levels=((0, 4),)),
        "no channels": Case(group_channels=0),
    },
    extreme={
        "batch": _TINY._replace(batch=LONG),
        "queries": _TINY._replace(queries=LONG),
        "points": _TINY._replace(points=LONG),
        "groups": _TINY._replace(groups=LONG),
        "rows and columns": _TINY._replace(cameras=2, points=9, levels=((LONG, 1),)),
        "most cameras": _TINY._replace(cameras=512),
        "beyond the cameras": _TINY._replace(cameras=513),
        "most channels": _TINY._replace(levels=((1, 1),), group_channels=2**20 - 1),
        "beyond the channels": _TINY._replace(levels=((1, 1),), group_channels=2**20),
    },
    draw=_draw,
)

record = record_of(
    "deformable_aggregation",
    _arguments,
    _CASES,
    {
        r"value has shape \(2, 16\); expected \(N, S, C\)": {0: torch.ones(2, 16)},
        "value_spatial_shapes has dtype torch.float32": {1: torch.ones(2, 2, 2)},
        r"value_level_start_index has shape \(4,\); expected \(K=2, L=2\)": {2: torch.arange(4)},
        r"sampling_locations has shape .*expected .*K=2, 2\)": {3: torch.ones(2, 3, 2, 1, 2)},
        r"attention_weights has shape .*expected .*L=2, G\)": {4: torch.ones(2, 3, 2, 2, 1, 2)},
        "G is 3; expected a positive divisor of value's C=4": {4: torch.ones(2, 3, 2, 2, 2, 3)},
    },
    bad_values={
        "value_spatial_shapes is .*; expected": {1: torch.full((2, 2, 2), 3)},
        "value_level_start_index is .*; expected": {2: torch.tensor([[0, 6], [8, 15]])},
        "value_level_start_index is .*-9.*; expected": {2: torch.tensor([[-9, 6], [8, 2**40]])},
    },
    batched=("value", "sampling_locations", "attention_weights"),
)
record = replace(record, function=deformable_aggregation)
