from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import cvops
from cvops.ops.boxes3d.points_in_boxes import operator as points_in_boxes
from cvops.ops.boxes3d.roiaware_pool3d import points_of_box_cells
from cvops.ops.boxes3d.roipoint_pool3d import points_of_boxes
from cvops.testing.record import LayerRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Change,
)
from cvops.testing.records.points._clouds import Case, search_record

_CASES = {
    "few": Case(),
    "many boxes": Case(2, 50, 37, count=3),
    "many points": Case(3, 700, 20, count=40),
    "on faces": Case(2, 300, 20, count=2, whole=True),
    "wild": Case(2, 300, 40, count=5, wild=True),
}
_SMOOTH = {"small": Case(2, 6, 6), "larger": Case(4, 11, 5)}
_EXTREME = {
    "clouds": Case(LONG, 1, 1, count=2),
    "points": Case(1, LONG, 3),
    "boxes": Case(1, 5, LONG, count=3),
    "slots": Case(1, 50, 3, count=LONG),
}


def _scenes(case: Case) -> tuple[Tensor, Tensor]:
    boxes = replace(case, columns=7).cloud(1, case.others)
    boxes[..., 2:6] += torch.tensor([-2, 3, 3, 3])
    boxes[..., 6] *= not case.whole
    return replace(case, columns=3).cloud(0, case.points), boxes


_record = partial(
    search_record,
    cases=_CASES,
    empty={"no clouds": Case(batch=0), "no boxes": Case(others=0)},
    smooth=_SMOOTH,
    extreme=_EXTREME,
)

_SCENE_MISTAKES: dict[str, Change] = {
    r"points has shape \(2, 6, 4\); expected \(B, N, C=3\)": {0: torch.ones(2, 6, 4)},
    r"boxes has shape \(2, 6, 9\); expected \(B=2, K, 7\)": {1: torch.ones(2, 6, 9)},
}

records = [
    _record(
        "points_in_boxes",
        points_in_boxes,
        lambda case: (*_scenes(case), case.count % 2 == 0),
        _SCENE_MISTAKES,
    ),
    _record(
        "points_of_boxes",
        points_of_boxes,
        lambda case: (*_scenes(case), case.count),
        {**_SCENE_MISTAKES, "num_sampled_points is 0": {2: 0}},
    ),
    _record(
        "points_of_box_cells",
        points_of_box_cells,
        lambda case: (*(x[:4].flatten(0, 1) for x in _scenes(case)), (2, 3, 4), case.count),
        {
            r"rois has shape \(6, 9\); expected \(K, 7\)": {1: torch.ones(6, 9)},
            r"out_size is \(2, 0, 2\); expected 3 values from 1": {2: (2, 0, 2)},
            "max_pts_per_voxel is 0": {3: 0},
        },
    ),
]


def _box(*counts: int) -> Tensor:
    return torch.tensor([0.5, 0.5, 0, 2, 2, 1, 0.3]).expand(*counts, 7)


layers = [
    LayerRecord(
        cvops.RoIPointPool3d,
        (4,),
        lambda n: (torch.rand(n, 9, 3), torch.randn(n, 9, 2), _box(n, 2)),
        is_one_fx_node=True,
    ),
    LayerRecord(
        cvops.RoIAwarePool3d,
        (2,),
        lambda n: (_box(n), torch.rand(9, 3), torch.randn(9, 2)),
        is_one_fx_node=True,
        features=2,
    ),
]
