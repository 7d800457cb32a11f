from __future__ import annotations

from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    flag,
    length,
    made_wild,
    uniform,
)


def _wild(values: Tensor, seed: int) -> Tensor:
    """Unusable, or ordinary. A sliver's area has too few right digits to compare backends by."""
    wild = made_wild(values, seed)
    return torch.where(wild.abs() == 6e4, values.round(), wild)


@dataclass(frozen=True)
class Case:
    rows: int = 30
    others: int = 9
    whole: bool = False  # on a lattice, where shapes touch, coincide and collapse
    wild: bool = False
    option: bool = False
    spread: float = 6

    def shapes(self, seed: int, count: int, corners: int) -> Tensor:
        """Any corners, so quadrilaterals are often concave, or cross themselves."""
        centres = uniform(seed, 0, self.spread, count, 1, 2)
        values = (centres + uniform(seed + 10, -3, 3, count, corners, 2)).flatten(1)
        return _wild(values, seed + 20) if self.wild else values.round() if self.whole else values


def _finite(*args: Tensor) -> Args:
    """Rows that float16 cannot hold become zeros. A loss gives NaN there, as other tests show."""
    return tuple(torch.where((x.abs() <= 6e4).all(-1, keepdim=True), x, 0) for x in args)


def _draw(random: Random) -> Case:
    return Case(length(random, 90, 0), length(random, 40, 0), *(flag(random) for _ in range(3)))


def _for_overlaps(case: Case) -> Args:
    others = case.shapes(1, case.rows if case.option else case.others, 4)
    return case.shapes(0, case.rows, 4), others, "iof" if case.rows % 2 else "iou", case.option


def _for_nms(case: Case) -> Args:
    classes = uniform(2, 0, 3, case.rows).long() if case.option else None
    return case.shapes(0, case.rows, 4), uniform(1, 0, 1, case.rows), classes, 0.2137, -1


def _for_loss(case: Case) -> Args:
    boxes = [
        uniform(i, 0, 1, 2, case.rows, 7) * torch.tensor([2, 2, 1, 3, 3, 2, 7]) + 1
        for i in range(2)
    ]
    if case.whole or case.wild:  # with parallel edges, which coincide
        boxes = [_wild(x, 5) if case.wild else x.round() for x in boxes]
        boxes[0][..., 6] = boxes[1][..., 6] = 0
    return _finite(*(x if case.option else x[..., [0, 1, 3, 4, 6]] for x in boxes))


_CASES = Cases(
    {
        "any": Case(),
        "apart": Case(301, 70, spread=40),
        "on a lattice": Case(200, 20, whole=True),
        "paired": Case(151, whole=True, option=True),
        "wild": Case(90, wild=True),
        "other form": Case(option=True),
    },
    {"small": Case(3, 4, spread=1), "larger": Case(7, 9, spread=1)},
    {"no rows": Case(0)},
    {"rows": Case(LONG, 1), "others": Case(1, LONG)},
    _draw,
)
_NINE: dict[str, Change] = {
    r"pointsets has shape \(3, 16\); expected \(N, 18\)": {0: torch.ones(3, 16)}
}

records = [
    record_of(
        "box_iou_quadri",
        _for_overlaps,
        _CASES,
        {r"bboxes2 has shape \(3, 5\)": {1: torch.ones(3, 5)}},
        batched=("bboxes1",),
    ),
    record_of(
        "nms_quadri",
        _for_nms,
        _CASES._replace(extreme={"rows": Case(1100, spread=99)}),
        {r"boxes has shape \(3, 5\); expected \(n, 8\)": {0: torch.ones(3, 5)}},
    ),
    record_of(
        "convex_iou",
        lambda x: (x.shapes(0, x.rows, 9), x.shapes(1, x.others, 4)),
        _CASES,
        _NINE,
        batched=("pointsets",),
    ),
    record_of(
        "convex_giou",
        lambda x: _finite(x.shapes(0, x.rows, 9), x.shapes(1, x.rows, 4)),
        _CASES,
        _NINE,
    ),
    record_of("min_area_polygons", lambda x: (x.shapes(0, x.rows, 9),), _CASES, _NINE),
    record_of(
        "points_in_polygons",
        lambda x: (x.shapes(0, x.rows, 1), x.shapes(1, x.others, 4)),
        _CASES,
        {r"points has shape \(3, 3\); expected \(B, 2\)": {0: torch.ones(3, 3)}},
        batched=("points",),
    ),
    record_of(
        "diff_iou_rotated",
        _for_loss,
        _CASES,
        {r"box2 has shape \(2, 3, 7\); expected \(B=2, N=3, 5\)": {1: torch.ones(2, 3, 7)}},
        batched=("box1", "box2"),
        has_onnx_form=False,
    ),
]
