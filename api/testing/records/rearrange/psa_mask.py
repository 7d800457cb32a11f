from __future__ import annotations

from random import Random

import cvops
from cvops import psa_mask
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    drawn,
    extremes,
    length,
    mistakes,
    random_maps,
    samples,
    uniform,
)


def _arguments(case: tuple[int, ...]) -> Args:
    """From (type, N, H, W, mh, mw)."""
    psa_type, images, height, width, rows, columns = case
    return uniform(0, -1, 1, images, rows * columns, height, width), psa_type, (rows, columns)


_SIZES = {
    "an even window": (2, 8, 8, 4, 4),
    "a window that just covers": (2, 5, 19, 9, 37),
    "a window that more than covers": (1, 3, 4, 8, 11),
    "one place": (2, 3, 2, 1, 1),
    "wider than a tile": (1, 2, 71, 2, 90),
    "wide with a small window": (1, 3, 133, 3, 6),
}
_CASES = {
    f"{name}, {kind}": (number, *sizes)
    for name, sizes in _SIZES.items()
    for number, kind in enumerate(["collect", "distribute"])
}
_SMOOTH = {"small": (1, 2, 3, 4, 2, 3), "larger": (1, 3, 4, 5, 2, 3)}
_EMPTY = {
    "no images": (0, 0, 3, 4, 2, 3),
    "no rows": (1, 2, 0, 4, 2, 3),
    "no columns": (0, 2, 3, 0, 2, 3),
}

_EXTREME = {
    "images": (0, LONG, 2, 2, 2, 2),
    "rows": (1, 1, 700, 1, 3, 1),
    "columns": (0, 1, 1, 700, 1, 3),
    "the window's rows": (0, 1, 2, 3, LONG, 1),
    "the window's columns": (1, 1, 2, 3, 1, LONG),
}


def _draw_case(random: Random) -> tuple[int, ...]:
    sizes = (length(random, highest) for highest in (6, 72, 12, 80))
    return random.randint(0, 1), length(random, 2, 0), *sizes


def _invalid() -> list[Invalid]:
    args = _arguments(_SMOOTH["small"])
    changes: dict[str, Change] = {
        r"input has shape \(2, 6, 3, 4\); expected \(N, mh\*mw=9, H, W\)": {2: (3, 3)},
        r"input has shape \(6, 3, 4\)": {0: args[0][0]},
        "psa_type is 2; expected 0, 1, 'collect' or 'distribute'": {1: 2},
        r"mask_size is \(-2, -3\); expected 2 values from 1": {2: (-2, -3)},
    }
    return mistakes(args, changes)


record = OpRecord(
    "psa_mask",
    psa_mask,
    samples(_CASES, _arguments),
    samples(_SMOOTH, _arguments),
    samples(_EMPTY, _arguments),
    _invalid,
    features=("input",),
    draw=drawn(_draw_case, _arguments),
    batched=("input",),
    extreme=extremes(_EXTREME, _arguments),
)


layer = LayerRecord(cvops.PSAMask, ("collect", 2), random_maps(4))
