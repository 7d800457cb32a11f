from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from cvops.ops.segments._groups import (
    group_softmax,
    group_winners,
    reduce_groups,
    reduce_integer_groups,
)
from cvops.registry import Operator
from cvops.testing.record import OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    drawn,
    extremes,
    flag,
    length,
    mistakes,
    samples,
    uniform,
)

_REDUCTIONS = "sum", "mean", "min", "max"


@dataclass(frozen=True)
class Case:
    """`skew` is the power to which uniform numbers are raised, so a high one fills group 0."""

    shape: tuple[int, ...] = (2, 7, 3)
    groups: int = 4
    dim: int = 1
    reduce: str = "mean"
    by_offsets: bool = False
    skips_nan: bool = False
    skew: float = 1

    def grouping(self) -> Args:
        """Some rows are in no group."""
        rows = self.shape[self.dim]
        if self.by_offsets:
            shares = uniform(1, 0, 1, self.groups + 1) ** self.skew
            return None, (shares * (rows + 1)).long().sort()[0].int(), self.groups, self.dim
        index = (uniform(1, 0, 1, rows) ** self.skew * self.groups).long()
        is_member = (uniform(2, 0, 1, rows) < 0.9) & (self.groups > 0)
        return torch.where(is_member, index, -1), None, self.groups, self.dim


def _for_softmax(case: Case) -> Args:
    return uniform(0, -4, 4, *case.shape), *case.grouping()


def _for_floats(case: Case) -> Args:
    """Extremes are often tied."""
    values = uniform(0, -4, 4, *case.shape)
    values = (values * 4).round() if case.reduce in ("min", "max") else values
    return values, *case.grouping(), case.reduce, case.skips_nan


def _for_integers(case: Case) -> Args:
    dtype = (torch.int64, torch.int32, torch.int8)[case.shape[-1] % 3]
    values = uniform(0, -128, 128, *case.shape).floor().to(dtype)
    return values, *case.grouping(), case.reduce, case.skips_nan


def _for_winners(case: Case) -> Args:
    case = replace(case, reduce="min" if case.reduce in ("sum", "min") else "max")
    return (_for_integers if case.groups % 5 == 1 else _for_floats)(case)


# The kernels cut a group of over 64 rows into chunks, and merge 16 chunks in each round.
_SHAPES = {
    "one channel": Case((90,), 31, 0),
    "three channels": Case((150, 3), 40, 0, skips_nan=True),
    "packs, and long groups": Case((700, 20), 33, -2, skew=6),
    "wide rows": Case((300, 64), 20, 0, skew=4),
    "a batch of narrow rows": Case((3, 300, 2), 50, 1, skew=2),
    "a middle axis": Case((3, 2, 200, 5, 7), 6, 2, skew=2),
    "three rounds of merging": Case((17_000, 4), 3, 0, skew=3, skips_nan=True),
}
_VARIANTS = [(False, "sum"), (True, "max"), (False, "min"), (True, "mean")]
_CASES = {
    f"{name}, {reduce} by {'offsets' if by_offsets else 'index'}": replace(
        case, by_offsets=by_offsets, reduce=reduce
    )
    for name, case in _SHAPES.items()
    for by_offsets, reduce in [*_VARIANTS, (False, "mean")]
}
# Where sums and means are beside the point, one variant of each form is enough.
_FEWER_CASES = {name: x for name, x in _CASES.items() if (x.by_offsets, x.reduce) in _VARIANTS[1:3]}
_SMALL = Case()
_SMOOTH = {"small": _SMALL, "larger": Case((3, 9, 6))}
_EMPTY = {
    "no groups": Case(groups=0),
    "no segments": Case(groups=0, by_offsets=True, reduce="max"),
    "no channels": Case((2, 7, 0)),
    "no batch": Case((0, 7, 3), reduce="min"),
}
_NO_ROWS = {
    f"no rows, {reduce}": Case((0, 3), dim=0, reduce=reduce, by_offsets=reduce == "max")
    for reduce in _REDUCTIONS
}
_EXTREME = {
    "rows": Case((LONG, 5), 9, 0, "max", skew=4),
    "one segment": Case((LONG, 4), 2, 0, by_offsets=True),
    "groups": Case((300, 3), LONG, 0),
    "channels": Case((5, LONG), 2, 0, "sum"),
    "batch": Case((LONG, 5), 2, 1, "min", by_offsets=True),
    "beyond 8 axes": Case((1,) * 8 + (5,), 2, -1),
}


def _draw_case(random: Random) -> Case:
    shape = length(random, 3), length(random, 400, 0), length(random, 40)
    options = random.choice(_REDUCTIONS), flag(random), flag(random), random.choice([1, 5])
    return Case(shape, length(random, 50, 0), 1, *options)


def _record(operator: Operator, arguments: Callable[[Case], Args]) -> OpRecord:
    is_reduction = operator in (reduce_groups, reduce_integer_groups)
    # Every result is then 0, or a position in the first axis.
    zeros = torch.zeros_like(arguments(_SMALL)[0][0])

    def grouped_by(index: Tensor | None, offsets: Tensor | None) -> Change:
        return {0: zeros, 1: index, 2: offsets, 4: 0}

    invalid: dict[str, Change] = {
        "input has dtype torch.bool": {0: zeros.bool()},
        r"index has shape \(3,\); expected \(N=7\)": {1: torch.arange(3)},
        r"offsets has shape \(3,\); expected \(num_groups \+ 1=5\)": {1: None, 2: torch.arange(3)},
        "index and offsets are both given or both None": {1: None},
        "num_groups is -1": {3: -1},
        "dim is 3; expected an axis": {4: 3},
    }
    if operator is not group_softmax:
        invalid["reduce is 'mul'; expected .*'min' or 'max'"] = {5: "mul"}
    bad_values = {
        "index has 4; expected -1 for no group": grouped_by(torch.arange(7) % 5, None),
        "index has -2": grouped_by(torch.arange(7) % 5 - 2, None),
        "offsets run from 0 to 8; expected .* N=7": grouped_by(None, torch.arange(5) * 2),
        "offsets fall after entry 1": grouped_by(None, torch.tensor([0, 5, 2, 6, 7])),
    }
    return OpRecord(
        operator.name,
        operator,
        samples(_CASES if is_reduction else _FEWER_CASES, arguments),
        samples(_SMOOTH, arguments),
        samples(_EMPTY if operator is group_winners else _EMPTY | _NO_ROWS, arguments),
        lambda: mistakes(arguments(_SMALL), invalid),
        features=("input",),
        bad_values=lambda: mistakes(arguments(_SMALL), bad_values),
        draw=drawn(_draw_case, arguments),
        batched=("input",),
        extreme=extremes(_EXTREME, arguments),
        has_onnx_form=bool(operator.differentiable),
    )


records = [
    _record(reduce_groups, _for_floats),
    _record(reduce_integer_groups, _for_integers),
    _record(group_winners, _for_winners),
    _record(group_softmax, _for_softmax),
]
