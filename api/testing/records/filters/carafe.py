from __future__ import annotations

from random import Random

import cvops
from cvops import carafe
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


def _arguments(sizes: tuple[int, ...]) -> Args:
    """From (N, C, H, W, k, G, s)."""
    images, _, height, width, kernel, groups, scale = sizes
    masks = uniform(1, -1, 1, images, groups * kernel**2, height * scale, width * scale)
    return uniform(0, -1, 1, *sizes[:4]), masks, kernel, groups, scale


_CASES = {
    "usual": (2, 6, 5, 7, 5, 1, 2),
    "groups": (1, 6, 2, 3, 3, 3, 3),
    "several tiles": (2, 38, 9, 21, 7, 2, 4),
    "slabs": (1, 136, 6, 11, 3, 1, 2),
    "usual, in tiles and slabs": (1, 70, 11, 19, 5, 2, 2),
    "usual, and deep": (1, 67, 3, 2, 5, 1, 2),
    "one tap": (2, 3, 4, 1, 1, 1, 1),
}
_SMOOTH = {"small": (2, 4, 2, 3, 3, 2, 2), "larger": (3, 6, 4, 5, 3, 2, 2)}
_EMPTY = {
    "no images": (0, 4, 2, 3, 3, 2, 2),
    "no channels": (2, 0, 2, 3, 3, 1, 2),
    "no rows": (2, 4, 0, 3, 3, 2, 2),
}

_EXTREME = {
    "images": (LONG, 1, 1, 2, 1, 1, 1),
    "channels": (1, LONG, 1, 2, 1, 1, 1),
    "rows": (1, 1, LONG, 1, 3, 1, 1),
    "columns": (1, 1, 1, LONG, 3, 1, 1),
    "usual images": (LONG, 1, 1, 1, 5, 1, 2),
    "most scale": (1, 1, 1, 1, 1, 1, 2**10),
}


def _draw_sizes(random: Random) -> tuple[int, ...]:
    images, channels, groups, scale = (length(random, 3) for _ in range(4))
    sides = length(random, 9), length(random, 9)
    return images, channels * groups, *sides, random.choice([1, 3, 5]), groups, scale


def _invalid() -> list[Invalid]:
    changes: dict[str, Change] = {
        r"masks has shape \(2, 18, 4, 6\); expected \(N=2, G\*k\*k=18, H\*s=6, W\*s=9\)": {4: 3},
        "kernel_size is 2; expected an odd number": {2: 2},
        "group_size is 3; expected a positive divisor of features' C=4": {3: 3},
        "scale_factor is 0; expected 1 to": {4: 0},
    }
    return mistakes(_arguments(_SMOOTH["small"]), changes)


record = OpRecord(
    "carafe",
    carafe,
    samples(_CASES, _arguments),
    samples(_SMOOTH, _arguments),
    samples(_EMPTY, _arguments),
    _invalid,
    features=("features",),
    draw=drawn(_draw_sizes, _arguments),
    batched=("features", "masks"),
    extreme=extremes(_EXTREME, _arguments),
)


layers = [
    LayerRecord(cvops.CARAFE, (3, 1, 1), random_maps(4, 9)),
    LayerRecord(cvops.CARAFENaive, (3, 1, 1), random_maps(4, 9)),
    LayerRecord(cvops.CARAFEPack, (4, 2), random_maps(4)),
]
