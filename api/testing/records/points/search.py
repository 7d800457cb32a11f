from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

import cvops
from cvops.ops.points.ball_query import operator as ball_query
from cvops.ops.points.knn import nearest
from cvops.testing.record import LayerRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    mistakes,
    uniform,
)
from cvops.testing.records.points._clouds import SMOOTH, Case, search_record

_CASES = {
    "one leaf": Case(),
    "one point": Case(points=1),
    "more wanted than there are": Case(count=12),
    "two levels": Case(2, 1500, 40, count=20),
    "ties": Case(5, 700, 40, count=20, whole=True),
    "many wanted": Case(1, 900, 9, 2, 70, whole=True),
    "wide": Case(1, 200, 20, 19),
    "wild": Case(2, 300, 40, wild=True),
    "along a curve": Case(3, 2500, 20, count=40),
    "ties along a curve": Case(2, 4500, 9, 2, 70, whole=True),
    "far apart": Case(2, 6000, 50, count=9, apart=1e5),
    "wild along a curve": Case(2, 4100, 20, count=9, wild=True),
    "one wanted": Case(2, 301, 150, 2, 1, whole=True),
    "one wanted, wild": Case(2, 77, 150, 3, 1, wild=True),
    "wide and long": Case(2, 2100, 9, 33),
}
_EMPTY = {"no clouds": Case(batch=0)}
_EXTREME = {
    "clouds": Case(LONG, 2, 2, count=2),
    "points": Case(1, LONG, 9),
    "points, with ties": Case(2, LONG, 9, count=40, whole=True),
    "a cluster's worth": Case(2, 40_000, 9, count=40, wild=True),
    "queries": Case(1, 9, LONG),
    "columns": Case(1, 3, 2, 2**14, 2),
    "wanted": Case(1, 3, 2, count=2**11),
}


def _for_sampling(case: Case) -> Args:
    return case.cloud(0, case.points), case.count


def _for_distances(case: Case) -> Args:
    return replace(case, columns=case.points).cloud(0, case.points), case.count


def _for_nearest(case: Case) -> Args:
    return case.cloud(0, case.points), case.cloud(1, case.others), case.count


def _for_balls(case: Case) -> Args:
    points, centres, count = _for_nearest(case)
    options = float(case.whole), 0.75 * (1 + case.columns**0.5), count
    if not case.stacked:
        return points, centres, None, None, *options
    counts = []
    for seed, each in enumerate((case.points, case.others)):
        ends = uniform(seed, 0, case.batch * each, case.batch + 1).sort()[0].int()
        ends[0], ends[-1] = 0, case.batch * each
        counts.append(ends.diff())
    return points.flatten(0, 1), centres.flatten(0, 1), *counts, *options


_record = partial(search_record, cases=_CASES, empty=_EMPTY, extreme=_EXTREME)

_STACKED = {
    f"stacked, {x}": replace(_CASES[x], stacked=True) for x in ("one leaf", "ties", "wide and long")
}
_BAD_COUNTS: dict[str, Change] = {
    r"xyz_batch_cnt is \[9, 9\]; expected counts that add up to 14": {2: torch.tensor([9, 9])},
    r"center_xyz_batch_cnt is \[-1, 11\]": {3: torch.tensor([-1, 11])},
}

records = [
    _record(
        "ball_query",
        ball_query,
        _for_balls,
        {
            r"center_xyz has shape \(2, 5, 2\); expected \(B=2, M, C=3\)": {1: torch.ones(2, 5, 2)},
            "center_xyz_batch_cnt is None; expected both": {2: torch.tensor([7, 7])},
            "min_radius is 9.0; expected less than max_radius": {4: 9.0},
            "sample_num is 0; expected 1 to": {6: 0},
        },
        cases=_CASES | _STACKED,
        bad_values=lambda: mistakes(
            _for_balls(replace(SMOOTH["small"], stacked=True)), _BAD_COUNTS
        ),
    ),
    _record(
        "furthest_point_sample",
        cvops.furthest_point_sample,
        _for_sampling,
        {
            r"points_xyz has shape \(7, 3\); expected \(B, N, C\)": {0: torch.ones(7, 3)},
            "num_points is -1; expected 0 to": {1: -1},
        },
    ),
    _record(
        "furthest_point_sample_with_dist",
        cvops.furthest_point_sample_with_dist,
        _for_distances,
        {r"points_dist has shape \(2, 7, 3\); expected \(B, N=7, N=7\)": {0: torch.ones(2, 7, 3)}},
        cases={name: replace(case, points=min(case.points, 99)) for name, case in _CASES.items()},
        extreme={"clouds": _EXTREME["clouds"], "points": Case(1, 1100, whole=True)},
    ),
    _record(
        "knn",
        nearest,
        _for_nearest,
        {
            r"queries has shape \(1, 5, 3\); expected \(B=2, M, C=3\)": {1: torch.ones(1, 5, 3)},
            "k is 0; expected 1 to": {2: 0},
        },
    ),
]

layer = LayerRecord(
    cvops.PointsSampler,
    ([2, 3], ["FS", "D-FPS"], [4, -1]),
    lambda n: (torch.randn(n, 9, 3), torch.randn(n, 2, 9)),
    is_one_fx_node=True,
    features=None,
)
