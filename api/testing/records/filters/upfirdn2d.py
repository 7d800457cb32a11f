from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random

import torch

from cvops import upfirdn2d
from cvops.testing.record import Invalid, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    channels_last,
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
    map: tuple[int, int, int, int] = (2, 3, 9, 13)
    filter: tuple[int, ...] = (4, 4)
    up: tuple[int, int] = (1, 1)
    down: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (2, 1, 1, 2)
    flip: bool = False
    channels_last: bool = False
    is_product: bool = False  # of a column and a row, which the CPU then applies in turn


def arguments(case: Case) -> Args:
    input = uniform(0, -1, 1, *case.map)
    input = channels_last(input) if case.channels_last else input
    filter = uniform(1, -0.5, 1, *case.filter)
    if case.is_product:
        filter = (2 ** (filter[:, 0] * 3).round() * filter[:, 0].sign()).outer(filter[0])
    return input, filter, case.up, case.down, case.padding, case.flip, -1.5


_LARGE = Case((1, 2, 139, 75))
_SEPARABLE = Case((1, 3, 70, 29), (12,), padding=(6, 5, 5, 7))
_CASES = {
    "blur": _LARGE,
    "up": replace(_LARGE, up=(2, 2)),
    "up, evenly padded": Case(up=(2, 2), padding=(1, 2, 2, 1), flip=True),
    "down": replace(_LARGE, down=(2, 2)),
    "long odd rows": Case((1, 2, 19, 791)),
    "odd rows up": Case((1, 2, 19, 63), up=(2, 2), padding=(2, 2, 2, 1)),
    "odd rows down": Case((1, 2, 19, 202), down=(2, 2)),
    "three taps": Case(filter=(3, 3), up=(2, 2)),
    "six taps": Case(filter=(5, 6), down=(2, 2)),
    "seven taps": Case(filter=(7, 7), padding=(3, 3, 3, 3)),
    "a large filter down": replace(_SEPARABLE, filter=(13, 12), down=(2, 2)),
    "a large filter up": replace(_SEPARABLE, filter=(15, 5), up=(2, 2), channels_last=True),
    "a product": replace(_SEPARABLE, filter=(4, 3), up=(2, 1), down=(1, 2), is_product=True),
    "a flipped product": Case(filter=(2, 5), flip=True, is_product=True),
    "each axis its own": Case(filter=(2, 5), up=(3, 1), down=(2, 3)),
    "up beyond the filter": Case(filter=(1, 2), up=(5, 4), down=(1, 7)),
    "up one way and down the other": Case(up=(1, 2), down=(3, 1)),
    "cropped": Case(up=(2, 2), padding=(-3, 4, -5, -2)),
    "mostly padding": Case(padding=(11, -12, -10, 15)),
    "narrower than the filter": Case((2, 3, 1, 2), padding=(2, 2, 2, 2)),
    "a short 1-D filter": Case(filter=(4,), down=(2, 2), flip=True),
    "separable": _SEPARABLE,
    "separable up": replace(_SEPARABLE, up=(2, 2)),
    "separable down": replace(_SEPARABLE, filter=(9,), down=(2, 2)),
    "separable by four": replace(_SEPARABLE, filter=(24,), up=(4, 4)),
    "separable by three": replace(_SEPARABLE, up=(3, 2), down=(2, 3)),
    "channels last": Case((2, 19, 21, 10), channels_last=True),
    "channels last up": Case((2, 8, 9, 10), up=(2, 2), channels_last=True),
    "channels last and separable": replace(_SEPARABLE, down=(2, 2), channels_last=True),
}
_SMOOTH = {
    "small": Case((2, 3, 4, 5), (2, 3), (2, 1), (1, 2)),
    "larger": Case((3, 2, 6, 7), (2, 3), (2, 1), (1, 2)),
}
_EMPTY = {
    "no images": Case((0, 3, 9, 13)),
    "no channels": Case((2, 0, 9, 13)),
    "no rows": Case((2, 3, 0, 13), padding=(2, 2, 2, 3)),
    "no columns": Case((2, 3, 9, 0), padding=(2, 3, 2, 2)),
}

_EXTREME = {
    "images": Case((LONG, 1, 2, 3)),
    "channels": Case((1, LONG, 2, 3)),
    "channels last": Case((1, LONG, 2, 3), channels_last=True),
    "rows": Case((1, 1, LONG, 3), up=(2, 2)),
    "rows, by other factors": Case((1, 1, LONG, 2), (5, 2), (1, 3), (1, 2)),
    "columns": Case((1, 1, 3, LONG), down=(2, 2)),
    "a long filter": Case((1, 1, 2, 3), (130,), padding=(65, 64, 65, 64)),
    "most up": Case((1, 2, 2, 3), (2, 3), up=(2**10, 1)),
    "most up the other way": Case((1, 2, 2, 3), (3, 2), up=(1, 2**10)),
    "most down": Case((1, 1, 1100, 3), (2, 2), down=(2**10, 2**10)),
    "one pixel": Case((2, 3, 1, 1), up=(2, 2)),
}


def _draw_case(random: Random) -> Case:
    def factors() -> tuple[int, int]:
        return random.choice([(1, 1), (2, 2), (length(random, 4), length(random, 4))])

    height, width, up = length(random, 40), length(random, 140), factors()
    filter = random.choice([(4, 4), (length(random, 7), length(random, 7)), (length(random, 24),)])

    def margins(side: int, taps: int) -> tuple[int, int]:
        before = random.randint(-4, 12)
        return before, max(random.randint(-4, 12), taps - side - before)

    padding = *margins(width * up[0], filter[-1]), *margins(height * up[1], filter[0])
    shape = length(random, 2, 0), length(random, 9), height, width
    return Case(shape, filter, up, factors(), padding, flag(random))


def _invalid() -> list[Invalid]:
    input, filter, *_ = args = arguments(Case())
    changes: dict[str, Change] = {
        r"input has shape \(3, 9, 13\); expected \(N, C, H, W\)": {0: input[0]},
        r"filter has shape \(1, 4, 4\); expected \(fh, fw\)": {1: filter[None]},
        "filter has dtype torch.int64; expected": {1: filter.long()},
        r"filter has shape \(0, 4\); expected at least one tap": {1: filter[:0]},
        r"up is \(0, 1\); expected 2 values from 1 to 1024": {2: (0, 1)},
        r"up is \(1, 1000000000\)": {2: (1, 10**9)},
        r"down is \(1, 1, 1\); expected 2 values": {3: (1, 1, 1)},
        r"padding is \(1, 1, 1\); expected 4 values": {4: (1, 1, 1)},
        r"padding is \(0, 0, 0, 1000000000\)": {4: (0, 0, 0, 10**9)},
        r"the result's size would be \(0, 10\); expected": {4: (0, 0, -3, -3)},
        "gain is inf; expected a finite": {6: torch.inf},
    }
    return mistakes(args, changes)


record = OpRecord(
    "upfirdn2d",
    upfirdn2d,
    samples(_CASES, arguments),
    samples(_SMOOTH, arguments),
    samples(_EMPTY, arguments),
    _invalid,
    features=("input",),
    draw=drawn(_draw_case, arguments),
    batched=("input",),
    extreme=extremes(_EXTREME, arguments),
)
