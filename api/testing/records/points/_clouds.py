"""The clouds that the records of points, voxels and 3-D boxes share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from torch import Tensor

from cvops.registry import operators
from cvops.testing.record import OpRecord
from cvops.testing.records.core._inputs import (
    Args,
    Change,
    drawn,
    extremes,
    flag,
    length,
    made_wild,
    mistakes,
    samples,
    uniform,
)


@dataclass(frozen=True)
class Case:
    batch: int = 2
    points: int = 9
    others: int = 5  # queries, results or boxes
    columns: int = 3
    count: int = 4  # picks, neighbours, slots or terms
    whole: bool = False  # on a lattice, for ties and repeats
    wild: bool = False
    stacked: bool = False
    apart: float = 0  # the distance of every other point from the rest

    def cloud(self, seed: int, points: int) -> Tensor:
        values = uniform(seed, -3, 3, self.batch, points, self.columns)
        values[:, ::2] += self.apart
        return (
            made_wild(values, seed + 100) if self.wild else values.round() if self.whole else values
        )


SMOOTH = {"small": Case(2, 7, 5), "larger": Case(4, 11, 6)}


def draw_case(random: Random) -> Case:
    sizes = length(random, 3, 0), length(random, 400, 0), length(random, 70, 0)
    columns = random.choice([3, length(random, 20)])
    return Case(*sizes, columns, length(random, 80), flag(random), flag(random), flag(random))


def search_record(
    op: str,
    function: Callable[..., Any],
    arguments: Callable[[Case], Args],
    changes: dict[str, Change],
    *,
    cases: dict[str, Case],
    empty: dict[str, Case],
    extreme: dict[str, Case],
    smooth: dict[str, Case] = SMOOTH,
    **more: Any,
) -> OpRecord:
    """Of an op that finds indices. Its first argument takes the dtype under test."""
    return OpRecord(
        op,
        function,
        samples(cases, arguments),
        samples(smooth, arguments),
        samples(empty, arguments),
        lambda: mistakes(arguments(smooth["small"]), changes),
        features=operators()[op].argument_names[:1],
        draw=drawn(draw_case, arguments),
        extreme=extremes(extreme, arguments),
        has_onnx_form=False,
        **more,
    )
