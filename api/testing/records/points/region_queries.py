from __future__ import annotations

from dataclasses import replace

import torch

import cvops
from cvops.testing.records.core._inputs import LONG, Args, mistakes, uniform
from cvops.testing.records.points._clouds import SMOOTH, Case, search_record

_CASES = {
    "few": Case(),
    "no points": Case(points=0),
    "one point": Case(points=1),
    "more wanted than there are": Case(2, 300, 9, count=150),
    "fewer wanted than there are": Case(2, 1500, 40, count=5),
    "on the limits": Case(3, 700, 40, count=40, whole=True),
    "far-reaching": Case(2, 500, 20, 19, 70, stacked=True),
    "wild": Case(2, 300, 40, count=9, wild=True),
}
_EMPTY = {"no clouds": Case(batch=0), "no queries": Case(others=0)}
_EXTREME = {
    "clouds": Case(LONG, 2, 1, 0, 2),
    "points": Case(1, LONG, 9, count=2**10),
    "queries": Case(1, 9, LONG, 1),
    "wanted": Case(1, 3, 2, count=2**11),
}


def _for_voxels(case: Case) -> Args:
    """Here `columns` sets the grid's size and the range along x, and `stacked` picks int64."""
    sides = min(case.columns, 2) + 1, min(case.columns, 4) + 1, 2 * case.columns + 1
    solid, count = replace(case, columns=3), case.batch * case.points
    points = solid.cloud(0, case.points).flatten(0, 1)
    queries = solid.cloud(1, case.others).flatten(0, 1)
    table = uniform(2, -count - 1, count, case.batch, *sides).floor().clamp(-1, count - 1)
    cells = uniform(3, -0.25, 1.25, len(queries), 4) * torch.tensor([0, *sides])
    cells[:, 0] = uniform(4, 0, case.batch, len(queries))
    if case.wild:
        cells[::5, 1:] *= 2**61 / sides[2] if case.stacked else 2**30 / sides[2]
    dtype = torch.int64 if case.stacked else torch.int32
    max_range = 1, 2, case.columns // 2 + case.whole
    return points, table.to(dtype), queries, cells.floor().to(dtype), 5.0, max_range, case.count


def _for_cylinders(case: Case) -> Args:
    solid = replace(case, columns=3)
    rotations = replace(case, columns=9, apart=0).cloud(2, case.others).unflatten(2, (3, 3)) / 4
    clouds = solid.cloud(0, case.points), solid.cloud(1, case.others)
    return *clouds, rotations, 1.25, -0.5, 1.5, case.count


records = [
    search_record(
        "voxel_query",
        cvops.voxel_query,
        _for_voxels,
        {
            r"points has shape \(14, 2\); expected \(N, 3\)": {0: torch.ones(14, 2)},
            r"cells has shape \(10, 3\); expected \(M=10, 4\)": {3: torch.ones(10, 3).int()},
            "radius is -1.0; expected a positive number": {4: -1.0},
            r"max_range is \(1, 1, 513\); expected 3 values from 0 to 512": {5: (1, 1, 513)},
            "max_neighbours is 0; expected 1 to": {6: 0},
        },
        cases=_CASES,
        empty=_EMPTY,
        extreme={**_EXTREME, "range": Case(1, 900, 9, 1024, 2**10)},
        batched=("queries", "cells"),
        bad_values=lambda: mistakes(
            _for_voxels(SMOOTH["small"]),
            {
                "table has 14; expected rows less than N=14": {1: torch.full((2, 3, 4, 7), 14)},
                "cells has scene 2; expected 0 to": {3: torch.full((10, 4), 2)},
                "cells has scene -1; expected 0 to": {3: torch.full((10, 4), -1)},
            },
        ),
    ),
    search_record(
        "cylinder_query",
        cvops.cylinder_query,
        _for_cylinders,
        {
            r"points has shape \(2, 7, 2\); expected \(B, N, C=3\)": {0: torch.ones(2, 7, 2)},
            r"rotations has shape \(2, 5, 9\); expected": {2: torch.ones(2, 5, 9)},
            "radius is 0.0; expected a positive number": {3: 0.0},
            "min_height is 2.0; expected less than max_height=1.5": {4: 2.0},
            "max_neighbours is 0; expected 1 to": {6: 0},
        },
        cases=_CASES,
        empty=_EMPTY,
        extreme=_EXTREME,
    ),
]
