from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

import cvops
from cvops import sigmoid_focal_loss, softmax_focal_loss
from cvops.testing.record import Invalid, LayerRecord, OpRecord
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


@dataclass(frozen=True)
class Case:
    rows: int = 7
    classes: int = 5
    reduction: str = "none"
    gamma: float = 2.0
    weighted: bool = True
    spread: float = 4


_CASES = {
    "elements": Case(),
    "a mean": Case(reduction="mean", weighted=False),
    "a sum": Case(reduction="sum", gamma=1.5),
    "no damping": Case(gamma=0.0, spread=60),
    "saturated": Case(40, gamma=0.5, spread=120),
    "one class": Case(45, 1),
    "many rows": Case(3001, 19, "mean"),
    "many elements": Case(1030, 16, weighted=False),
    "eighty classes": Case(301, 80),
    "a thousand classes": Case(21, 1000, "mean"),
    "more classes than a tile": Case(5, 9001),
    "long saturated rows": Case(40, 513, gamma=0.5, spread=120),
}
_SMOOTH = {"small": Case(4, 3), "larger": Case(6, 5)}
_EMPTY = {
    **{f"no rows, {x}": Case(0, 3, x) for x in ("none", "mean", "sum")},
    **{f"no classes, {x}": Case(3, 0, x) for x in ("none", "mean")},
}

_EXTREME = {
    "rows": Case(LONG, 2),
    "rows in a mean": Case(LONG, 1, "mean"),
    "classes": Case(2, LONG),
    "a million classes": Case(1, 2**20 + 1, "sum"),
}


def _draw_case(random: Random) -> Case:
    return Case(
        length(random, 300, 0),
        length(random, random.choice([40, 300])),
        random.choice(["none", "mean", "sum"]),
        random.choice([2.0, 0.0, 0.5, 1.0, 3.5]),
        weighted=flag(random),
        spread=random.choice([4, 0.01, 30, 200]),
    )


def _record(function: Callable[..., Tensor], background: bool) -> OpRecord:
    def arguments(case: Case) -> Args:
        """Some labels are negative, and some background if there is such a label."""
        input = uniform(0, -case.spread, case.spread, case.rows, case.classes)
        target = (torch.arange(case.rows) * 37 + 2) % (case.classes + background + 1) - 1
        target[2::7] = -100
        weight = uniform(2, 0.5, 2, case.classes) if case.weighted else None
        return input, target, case.gamma, 0.3, weight, case.reduction

    def invalid() -> list[Invalid]:
        input, target, _, _, weight, _ = args = arguments(Case())
        changes: dict[str, Change] = {
            r"input has shape \(5,\); expected \(N, C\)": {0: input[0]},
            r"target has shape \(6,\); expected \(N=7\)": {1: target[1:]},
            "target has dtype torch.int32; expected torch.int64": {1: target.int()},
            "gamma is nan; expected a finite": {2: torch.nan},
            r"weight has shape \(4,\); expected \(C=5\)": {4: weight[1:]},
            "reduction is 'avg'; expected 'none', 'mean' or 'sum'": {5: "avg"},
        }
        return mistakes(args, changes)

    def bad_values() -> list[Invalid]:
        found = []
        for label, reduction in (5 + background, "none"), (2**40, "mean"):
            args = arguments(Case(reduction=reduction))
            args[1][3] = label
            found.append(Invalid(str(label), args, rf"target\[3\] is {label}; expected .* C=5"))
        return found

    return OpRecord(
        function.__name__,
        function,
        samples(_CASES, arguments),
        samples(_SMOOTH, arguments),
        samples(_EMPTY, arguments),
        invalid,
        features=("input",),
        bad_values=bad_values,
        draw=drawn(_draw_case, arguments),
        batched=("input", "target"),
        extreme=extremes(_EXTREME, arguments),
    )


sigmoid = _record(sigmoid_focal_loss, background=True)
softmax = _record(softmax_focal_loss, background=False)


def _labelled(count: int) -> Args:
    return torch.randn(count, 4), torch.randint(4, (count,))


layers = [
    LayerRecord(cvops.SigmoidFocalLoss, (2.0, 0.25, torch.tensor([1.0, 2, 3, 4])), _labelled),
    LayerRecord(cvops.SoftmaxFocalLoss, (2.0, 0.25), _labelled),
]
