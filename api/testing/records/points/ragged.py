from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import cvops
from cvops.testing.records.core._inputs import LONG, Args, Change, mistakes, uniform
from cvops.testing.records.points._clouds import SMOOTH, Case, search_record

# Here `stacked` makes the points their own queries, or lets the lowest index win a sampling tie.
_CASES = {
    "one leaf": Case(),
    "no points": Case(points=0),
    "one point": Case(1, 1),
    "empty clouds": Case(40, 2, 2, count=3),
    "many small clouds": Case(37, 20, 3, whole=True, stacked=True),
    "two levels": Case(3, 900, 40, count=20),
    "ties": Case(5, 700, 40, count=20, whole=True),
    "ties among themselves": Case(3, 200, 70, 2, 70, whole=True, stacked=True),
    "wide": Case(3, 200, 20, 19),
    "wild": Case(3, 300, 40, wild=True),
    "one wanted": Case(2, 301, 150, 2, 1, whole=True),
    "far apart": Case(2, 6000, 50, count=9, apart=1e5),
    "wide and long": Case(2, 2100, 9, 33),
}
_EMPTY = {"no clouds": Case(batch=0), "no queries": Case(others=0)}
_EXTREME = {
    "clouds": Case(1100, 2, 2, count=2),
    "points": Case(1, LONG, 9),
    "points, with ties": Case(4, LONG, 19, count=40, whole=True),
    "a cluster's worth": Case(3, 40_000, 19, count=40, wild=True),
    "queries": Case(1, 9, LONG),
    "columns": Case(1, 3, 2, 2**12, 2),
    "wanted": Case(1, 3, 2, count=2**11),
}


def _offsets(seed: int, clouds: int, each: int) -> Tensor:
    offsets = uniform(seed, 0, clouds * each, clouds + 1).sort()[0].long()
    offsets[0], offsets[-1] = 0, clouds * each
    return offsets


def _clouds(case: Case, seed: int, each: int) -> tuple[Tensor, Tensor]:
    return case.cloud(seed, each).flatten(0, 1), _offsets(seed + 2, case.batch, each)


def _for_nearest(case: Case) -> Args:
    queries = (None, None) if case.stacked else _clouds(case, 1, case.others)
    return *_clouds(case, 0, case.points), case.count, *queries


def _for_balls(case: Case) -> Args:
    points, offsets, *rest = _for_nearest(case)
    return points, offsets.int(), 2.0 if case.whole else 2 * case.columns**0.5 + 0.1, *rest


def _for_sampling(case: Case) -> Args:
    samples = _offsets(3, case.batch, case.others).int(), case.batch * case.others
    return *_clouds(case, 0, case.points), *samples, case.stacked


_MISTAKES: dict[str, Change] = {
    r"points has shape \(2, 7, 3\); expected \(N, C\)": {0: torch.ones(2, 7, 3)},
    "offsets has dtype torch.float32": {1: torch.zeros(3)},
    "offsets is empty": {1: torch.zeros(0, dtype=torch.int64)},
}
_BAD_OFFSETS: dict[str, Change] = {
    "offsets runs from 7 to 14; expected 0 to 14": {1: torch.tensor([7, 9, 14])},
    "offsets runs from 0 to 1099511627776": {1: torch.tensor([0, 2**35, 2**40])},
    "offsets has -3 after 0; expected it never to decrease": {1: torch.tensor([0, -3, 14])},
}
_DECREASING, _SHORT = torch.tensor([0, 99, 10]), torch.tensor([0, 2, 4])
_SMALL = SMOOTH["small"]
_record = partial(search_record, cases=_CASES, empty=_EMPTY, extreme=_EXTREME)

records = [
    _record(
        "ragged_knn",
        cvops.ragged_knn,
        _for_nearest,
        {
            **_MISTAKES,
            "k is 0; expected 1 to": {2: 0},
            r"queries has shape \(10, 2\); expected \(M, C=3\)": {3: torch.ones(10, 2)},
            "query_offsets is None; expected both": {4: None},
        },
        bad_values=lambda: mistakes(
            _for_nearest(_SMALL), {**_BAD_OFFSETS, "query_offsets has 10": {4: _DECREASING}}
        ),
    ),
    _record(
        "ragged_ball_query",
        cvops.ragged_ball_query,
        _for_balls,
        {
            **_MISTAKES,
            "radius is 0.0; expected a positive number": {2: 0.0},
            "max_neighbours is 0; expected 1 to": {3: 0},
            r"query_offsets has shape \(2,\); expected \(B \+ 1=3\)": {5: torch.tensor([0, 10])},
        },
        bad_values=lambda: mistakes(
            _for_balls(_SMALL), {**_BAD_OFFSETS, "query_offsets runs from 0 to 4": {5: _SHORT}}
        ),
    ),
    _record(
        "ragged_furthest_point_sample",
        cvops.ragged_furthest_point_sample,
        _for_sampling,
        {
            **_MISTAKES,
            r"sample_offsets has shape \(2,\); expected": {2: torch.tensor([0, 10])},
            "num_samples is -1; expected 0 to": {3: -1},
        },
        extreme={
            **_EXTREME,
            "queries": Case(1, 9, 2**11),
            "the lowest of many ties": replace(_EXTREME["points, with ties"], stacked=True),
            "the lowest in a cluster": Case(3, 30_000, 19, whole=True, stacked=True),
        },
        bad_values=lambda: mistakes(
            _for_sampling(_SMALL),
            {
                **_BAD_OFFSETS,
                "sample_offsets has 10 after 99": {2: _DECREASING},
                "sample_offsets runs from 0 to 4; expected 0 to 10": {2: _SHORT},
            },
        ),
    ),
]
