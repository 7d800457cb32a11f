from __future__ import annotations

from functools import partial

import torch

import cvops
from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.ops.voxels.voxelize import fill_voxels, voxel_cells
from cvops.testing.record import LayerRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    mistakes,
)
from cvops.testing.records.points._clouds import SMOOTH, Case, search_record

_GRID = (0.8, 0.5, 1.5), (-2.0, -2.5, -3.0, 2.8, 2.25, 3.0)
_CASES = {
    "few": Case(),
    "too many voxels": Case(1, 900, 30, 5),
    "too many points": Case(1, 900, 999, 4, 2, whole=True),
    "many columns": Case(1, 300, 999, 30, whole=True),
    "wild": Case(1, 300, 999, wild=True),
}
_EXTREME = {
    "points": Case(1, LONG, LONG),
    "columns": Case(1, 5, 5, 2**12),
    "slots": Case(1, 5, 5, count=LONG),
}


def _for_cells(case: Case) -> Args:
    points = case.cloud(0, case.points).flatten(0, 1)
    return points if case.columns >= 3 else points.repeat(1, 3), *_GRID


def _for_voxels(case: Case) -> Args:
    return *_for_cells(case), case.count, 8 if case in SMOOTH.values() else case.others


def _for_distinct(case: Case) -> Args:
    """Whole cases have few distinct rows, and wild ones entries of up to 61 bits."""
    values = (
        case.cloud(0, case.points).flatten(0, 1).nan_to_num(2.0**61, 2.0**40, -9).clamp(-9, 2.0**61)
    )
    cells = (
        (values + 2.5 + 0.4 * (case.columns > 3)) * (1 if case.whole or case.wild else 9)
    ).long()
    if case.points % 2:  # signed, with whole rows marked
        return (torch.where((cells == -1).any(1, keepdim=True), -1, cells),)
    return (cells.clamp(min=-1),)


_record = partial(
    search_record, cases=_CASES, empty={"no points": Case(points=0)}, extreme=_EXTREME
)

_AMBIGUOUS: dict[str, Change] = {r"coors has \[0, -1, 2\] in row 1": {}}
_GRID_MISTAKES: dict[str, Change] = {
    r"points has shape \(4, 2\); expected at least 3 columns": {0: torch.ones(4, 2)},
    r"voxel_size is \(1.0, 0.0, 1.0\); expected 3 positive": {1: (1.0, 0.0, 1.0)},
    r"coors_range is \(0.0, 1.0\); expected 6 finite": {2: (0.0, 1.0)},
    "expected each upper limit above its lower one": {2: (0.0, 0.0, 0.0, 1.0, -1.0, 1.0)},
}

records = [
    _record("voxel_cells", voxel_cells, _for_cells, _GRID_MISTAKES),
    _record(
        "fill_voxels",
        fill_voxels,
        _for_voxels,
        {**_GRID_MISTAKES, "max_points is -2": {3: -2}, "max_voxels is -2": {4: -2}},
    ),
    _record(
        "distinct_cells",
        distinct_cells,
        _for_distinct,
        {"coors has dtype torch.float32": {0: torch.ones(4, 3)}},
        bad_values=lambda: mistakes((torch.tensor([[-2, 0, 0], [0, -1, 2]]),), _AMBIGUOUS),
    ),
]

layers = [
    LayerRecord(
        cvops.Voxelization, (*_GRID, 3), lambda n: (torch.rand(n, 4),), is_one_fx_node=True
    ),
    LayerRecord(
        cvops.DynamicScatter,
        (*_GRID, False),
        lambda n: (torch.randn(n, 4), torch.randint(2, (n, 3))),
    ),
]
