from __future__ import annotations

from dataclasses import dataclass
from random import Random

import torch

from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    channels_last,
    flag,
    length,
    made_wild,
    uniform,
)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int] = (2, 3, 12, 14)  # of the finest level
    levels: int = 3
    boxes: int = 20
    bins: tuple[int, int] = (2, 3)
    ratio: int = 2
    given: bool = False
    wild: bool = False
    last: bool = False


def _arguments(case: Case) -> Args:
    images, channels, *sides = case.shape
    maps = [
        uniform(level, -1, 1, images, channels, *(-(-side >> level) for side in sides))
        for level in range(case.levels)
    ]
    first, *others = map(channels_last, maps) if case.last else maps
    low = uniform(10, -0.2, 0.7, case.boxes, 2) * torch.tensor(sides[::-1]).clamp(max=50)
    corners = torch.cat([low, low + 2 ** uniform(11, -1, 3.5, case.boxes, 2)], 1) * 2
    index = uniform(12, 0, images, case.boxes, 1).floor()
    rois = torch.cat([index, made_wild(corners, 13) if case.wild else corners], 1)
    levels = uniform(14, -1, case.levels + 1, case.boxes).floor().long() if case.given else None
    scales = [0.5 / 2**level for level in range(case.levels)]
    absent = [None] * (8 - case.levels)
    return first, rois, levels, *others, *absent, case.bins, scales, case.ratio, not case.last, 2.0


def _draw(random: Random) -> Case:
    shape = length(random, 3), length(random, 72), length(random, 30), length(random, 30)
    bins, flags = (length(random, 7), length(random, 7)), [flag(random) for _ in range(3)]
    return Case(shape, length(random, 8), length(random, 60, 0), bins, length(random, 2, 0), *flags)


_CASES = Cases(
    {
        "few channels": Case(),
        "one level": Case(levels=1, ratio=0),
        "all levels, given": Case(levels=8, boxes=70, given=True),
        "a detector's": Case((2, 80, 24, 32), 4, 90, (7, 7), 0),
        "channels last": Case((2, 48, 24, 32), 4, 40, (7, 7), last=True),
        "single bins": Case(boxes=300, bins=(1, 1)),
        "wild": Case(boxes=60, wild=True),
    },
    {"small": Case((2, 2, 4, 6), 2, 5), "larger": Case((3, 3, 6, 8), 2, 7)},
    {"no boxes": Case(boxes=0), "no channels": Case((2, 0, 4, 5)), "no rows": Case((2, 3, 0, 5))},
    {"boxes": Case((1, 1, 4, 4), 2, LONG, (1, 2)), "images": Case((LONG, 1, 2, 2), 2, 9)},
    _draw,
)

record = record_of(
    "pyramid_roi_align",
    _arguments,
    _CASES,
    {
        r"spatial_scales is \[1.0\]; expected one for each of 2 maps": {11: [1.0]},
        r"features\[1\] is .*; expected the first's": {3: torch.ones(2, 5, 2, 3).double()},
        r"levels has shape \(2,\); expected \(K=5\)": {2: torch.ones(2).int()},
    },
    {r"rois\[0\] has image index 7": {1: torch.tensor([[7.0, 0, 0, 9, 9]]).double()}},
    features=tuple(f"map{level}" for level in range(8)),
    batched=("rois", "levels"),
)
