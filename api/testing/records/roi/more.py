from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

import cvops
from cvops.testing.record import LayerRecord
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    channels_last,
    flag,
    length,
    made_wild,
    uniform,
)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int] = (2, 3, 6, 7)
    boxes: int = 5
    bins: tuple[int, int] = (2, 3)
    wild: bool = False
    last: bool = False

    def maps(self, times: int = 1) -> Tensor:
        maps = uniform(0, -1, 1, self.shape[0], times * self.shape[1], *self.shape[2:])
        return channels_last(maps) if self.last else maps

    def corners(self, *count: int) -> Tensor:
        sides = torch.tensor(self.shape[:1:-1]).clamp(max=50)
        low = uniform(1, -0.2, 0.7, *count, 2) * sides
        corners = torch.cat([low, low + 1 + uniform(2, 0, 0.6, *count, 2) * sides], -1)
        return made_wild(corners, 3) if self.wild else corners


def _draw(random: Random) -> Case:
    shape = length(random, 3), length(random, 40), length(random, 12), length(random, 12)
    return Case(
        shape,
        length(random, 80, 0),
        (length(random, 5), length(random, 5)),
        flag(random),
        flag(random),
    )


def _for_prroi(case: Case) -> Args:
    # Halfway, so that a finite difference names the same image.
    images = uniform(4, 0, case.shape[0], case.boxes, 1).floor() + 0.5
    return case.maps(), torch.cat([images, case.corners(case.boxes) * 2], 1), case.bins, 0.5


def _for_borders(case: Case) -> Args:
    return case.maps(4), case.corners(case.shape[0], case.boxes), case.bins[1]


def _for_blending(case: Case) -> Args:
    return case.maps(case.bins[1]), uniform(1, -9, 9, case.shape[0]), case.bins[1]


def _for_taps(case: Case) -> Args:
    """Corners are kept off the pixels, where the last bit of a sine would choose another."""
    images, _, *sides = case.shape
    places = (uniform(1, -0.3, 1.3, images, *sides, 2) * torch.tensor(sides)).floor().clamp(max=60)
    sizes = 2 * uniform(2, 0, 3, images, *sides, 2).floor()
    angles = uniform(3, -3, 3, images, *sides, 1).floor() * math.pi / 2 + 0.02
    places = made_wild(places + 0.375, 4) if case.wild else places + 0.375
    return torch.cat([places * 2, sizes * 2, angles], 3), 0.5, 1 + 4 * (case.bins[1] % 2)


def _for_filters(case: Case) -> Args:
    *outer, height, width = case.shape
    taps = case.bins[0], min(height, 5), min(width, 3)
    indices = uniform(1, 0, 1, math.prod(taps), case.bins[1]).argsort(0) + 1
    return uniform(0, -1, 1, *outer, *taps), indices.view(*taps, -1).to(
        torch.int64 if case.last else torch.int32
    )


_CASES = Cases(
    {
        "few channels": Case(),
        "spans": Case((3, 37, 9, 8), 70, (3, 11), last=True),
        "large bins": Case((2, 18, 34, 41), 66, (1, 2)),
        "one pixel": Case((1, 2, 1, 1), bins=(1, 1)),
        "wild": Case(boxes=40, wild=True),
    },
    {"small": Case((2, 2, 4, 5), 3), "larger": Case((4, 3, 6, 7), 5)},
    {"no boxes": Case((0, 3, 4, 5), 0), "no channels": Case((2, 0, 4, 5))},
    {
        "images": Case((LONG, 1, 1, 1), 2, (1, 1)),
        "channels": Case((1, LONG, 1, 2), 2, (1, 1)),
        "rows": Case((1, 2, LONG, 1), 3),
        "boxes": Case((1, 1, 3, 3), LONG, (1, 2)),
    },
    _draw,
)
_NO_IMAGE: dict[str, Change] = {
    r"rois\[0\] has image index 7": {1: torch.tensor([[7.0, 0, 0, 2, 2]]).double()}
}
_REPEATS: dict[str, Change] = {
    r"indices\[..., 0\] is no permutation of 1 to 24": {1: torch.ones(2, 4, 3, 3).int()}
}

records = [
    record_of(
        "prroi_pool",
        _for_prroi,
        _CASES,
        {r"rois has shape \(3, 4\); expected \(K, 5\)": {1: torch.ones(3, 4)}},
        _NO_IMAGE,
        batched=("rois",),
    ),
    record_of(
        "border_align",
        _for_borders,
        _CASES,
        {r"expected \(N, 4\*C, H, W\)": {0: torch.ones(2, 3, 4, 5)}, "pool_size is 0": {2: 0}},
        batched=("input", "boxes"),
    ),
    record_of(
        "blend_orientations",
        _for_blending,
        _CASES,
        {"num_orientations is 4; expected a positive divisor of C=6": {2: 4}},
        batched=("input", "angles"),
    ),
    record_of(
        "feature_taps",
        _for_taps,
        _CASES._replace(empty={"no images": Case((0, 3, 4, 5)), "no rows": Case((2, 3, 0, 5))}),
        {"points is 3; expected 1 or 5": {2: 3}},
        batched=("boxes",),
        has_onnx_form=True,
    ),
    record_of(
        "active_rotated_filter",
        _for_filters,
        _CASES,
        {r"indices has shape \(1, 3, 3, 8\); expected \(O=2": {1: torch.ones(1, 3, 3, 8).int()}},
        _REPEATS,
        batched=("input",),
    ),
]


def _with_boxes(columns: int) -> Callable[[int], Args]:
    return lambda count: (
        torch.randn(2, 4, 5, 6),
        torch.nn.functional.pad(torch.rand(count, columns).cumsum(1), (1, 0)),
    )


layers = [
    LayerRecord(cvops.PrRoIPool, (2,), _with_boxes(4)),
    LayerRecord(cvops.BezierAlign, (2, 0.5, 0), _with_boxes(16), is_one_fx_node=True),
    LayerRecord(cvops.RiRoIAlignRotated, (2, 1.0, 2, 2), _with_boxes(5)),
    LayerRecord(
        cvops.BorderAlign, (3,), lambda n: (torch.randn(2, 4, 5, 6), 5 * torch.rand(2, n, 4))
    ),
]
