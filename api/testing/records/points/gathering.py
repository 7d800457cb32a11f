from __future__ import annotations

from dataclasses import replace
from random import Random

import torch

import cvops
from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.points.chamfer_distance import paired_distances
from cvops.testing.record import LayerRecord, OpRecord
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
from cvops.testing.records.points._clouds import SMOOTH, Case

# Here a case's columns are channels.
_CASES = {
    "single channels": Case(columns=1),
    "a partial strip": Case(2, 37, 150, 11, 3),
    "several strips": Case(3, 50, 300, 35, 3),
    "few reads": Case(2, 400, 9, 17, 1),
    "long rows": Case(1, 20, 30, 133, 5),
    "added atomically": Case(2, 300, 4200, 5, 3),
    "strips added atomically": Case(2, 300, 4200, 70, 1),
    "means added atomically": Case(2, 300, 4200, 3, 4),
}
_EMPTY = {"no results": Case(others=0), "no channels": Case(columns=0), "no clouds": Case(batch=0)}
_EXTREME = {
    "clouds": Case(LONG, 2, 2, 2, 2),
    "points": Case(1, LONG, 5, 9),
    "results": Case(1, 300, LONG, 9, 2),
    "too many points for a table": Case(2, 15_000, 15_001, 37, 2),
    "channels": Case(1, 3, 2, LONG),
    "terms": Case(1, 300, 2, 9, LONG),
}
_SMALL = SMOOTH["small"]


def _draw_case(random: Random) -> Case:
    sizes = length(random, 3, 0), length(random, 90), length(random, 300, 0)
    return Case(*sizes, length(random, 70), length(random, 5, 0))


def _for_interpolation(case: Case) -> Args:
    terms = case.batch, case.others, case.count
    features = uniform(0, -1, 1, case.batch, case.columns, case.points)
    return features, uniform(1, 0, case.points, *terms).int(), uniform(2, -1, 1, *terms)


def _for_gathering(case: Case) -> Args:
    features, indices, _ = _for_interpolation(replace(case, count=1))
    return features, indices[..., 0].long()


def _some_outside(count: int, limit: int) -> torch.Tensor:
    return uniform(1, -2, limit + 1, count).long()


def _for_rows(case: Case) -> Args:
    points = case.batch * case.points
    return uniform(0, -1, 1, points, case.columns), _some_outside(case.batch * case.others, points)


def _for_groups(case: Case) -> Args:
    """The number of terms chooses the reduction. Maxima are often tied."""
    kind = ("sum", "max", "mean", "max_or_zero", "mean", "max")[case.count % 6]
    features = uniform(0, -4, 4, case.batch * case.others, case.columns)
    groups, counts = _some_outside(len(features), case.points), uniform(2, 0, 4, case.points).int()
    return features.round() if "max" in kind else features, groups, counts, kind


_BAD_INDICES = {"indices has 7; expected at least 0 and less than N=7": 7, "indices has -1": -1}

records = [
    OpRecord(
        op,
        getattr(cvops, op),
        samples(_CASES, arguments),
        samples(SMOOTH, arguments),
        samples(_EMPTY, arguments),
        lambda arguments=arguments: mistakes(  # type: ignore[misc]
            arguments(_SMALL),
            {
                r"features has shape \(3, 7\); expected \(B, C, N\)": {0: torch.ones(3, 7)},
                "indices has dtype torch.float32": {1: arguments(_SMALL)[1].float()},
                r"indices has shape \(1, 5.*expected \(B=2, M": {1: arguments(_SMALL)[1][:1]},
            },
        ),
        features=("features",),
        bad_values=lambda arguments=arguments: mistakes(  # type: ignore[misc]
            arguments(_SMALL),
            {text: {1: arguments(_SMALL)[1].fill_(x)} for text, x in _BAD_INDICES.items()},
        ),
        draw=drawn(_draw_case, arguments),
        batched=("features", "indices", "weight"),
        extreme=extremes(_EXTREME, arguments),
    )
    for op, arguments in {
        "gather_points": _for_gathering,
        "three_interpolate": _for_interpolation,
    }.items()
]
rows = OpRecord(
    "gather_rows",
    gather_rows,
    samples(_CASES, _for_rows),
    samples(SMOOTH, _for_rows),
    samples(_EMPTY, _for_rows),
    lambda: mistakes(_for_rows(_SMALL), {"indices has dtype torch.float32": {1: torch.ones(3)}}),
    features=("features",),
    draw=drawn(_draw_case, _for_rows),
    batched=("indices",),
    extreme=extremes(_EXTREME, _for_rows),
)
groups = OpRecord(
    "reduce_rows",
    reduce_rows,
    samples(_CASES, _for_groups),
    samples({"small": Case(1, 7, 7), "larger": Case(1, 9, 12)}, _for_groups),
    samples({**_EMPTY, "no groups": Case(points=0, count=1)}, _for_groups),
    lambda: mistakes(
        _for_groups(_SMALL),
        {
            r"groups has shape \(3,\); expected \(N=10\)": {1: torch.arange(3)},
            "reduce_type is 'min'; expected 'max', 'sum' or 'mean'": {3: "min"},
        },
    ),
    features=("features",),
    draw=drawn(_draw_case, _for_groups),
    extreme=extremes(_EXTREME, _for_groups),
)


def _for_pairs(case: Case) -> Args:
    indices = uniform(2, 0, case.points, case.batch, case.others).int()
    return case.cloud(0, case.others), case.cloud(1, case.points), indices


pairs = OpRecord(
    "paired_distances",
    paired_distances,
    samples(_CASES, _for_pairs),
    samples(SMOOTH, _for_pairs),
    samples(_EMPTY, _for_pairs),
    lambda: mistakes(_for_pairs(_SMALL), {r"indices has shape \(3,\)": {2: torch.arange(3)}}),
    features=("queries",),
    draw=drawn(_draw_case, _for_pairs),
    batched=("queries", "points", "indices"),
    extreme=extremes(
        {name: _EXTREME[name] for name in ("clouds", "points", "results")}, _for_pairs
    ),
)


def _clouds(count: int) -> Args:
    return torch.randn(count, 9, 3), torch.randn(count, 4, 3), torch.randn(count, 2, 9)


layers = [
    LayerRecord(cvops.QueryAndGroup, (2.0, 3), _clouds),
    LayerRecord(cvops.GroupAll, (), _clouds, is_one_fx_node=True, features=None),
]
