from __future__ import annotations

from random import Random

import torch

import cvops
from cvops.testing.record import LayerRecord
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    length,
    random_maps,
    uniform,
)


def _arguments(sizes: tuple[int, ...]) -> Args:
    """From (N, C, H, W, D, dy, dx)."""
    return uniform(0, -1, 1, *sizes[:4]), uniform(1, -1, 1, *sizes[:4]), sizes[4], sizes[5:]


def _draw(random: Random) -> tuple[int, ...]:
    sizes = length(random, 3), length(random, 40), length(random, 20), length(random, 40)
    return *sizes, length(random, 4, 0), length(random, 3), length(random, 3)


record = record_of(
    "correlation",
    _arguments,
    Cases(
        {
            "near": (2, 3, 5, 6, 1, 1, 1),
            "dilated": (2, 35, 13, 37, 3, 2, 3),
            "slabs and chunks": (1, 70, 11, 29, 6, 1, 1),
            "usual, in tiles and slabs": (2, 35, 11, 19, 4, 1, 1),
            "beyond the map": (1, 2, 3, 2, 5, 1, 1),
        },
        {"small": (2, 3, 4, 5, 1, 1, 2), "larger": (3, 4, 6, 7, 1, 1, 2)},
        {"no images": (0, 3, 4, 5, 1, 1, 1), "no channels": (2, 0, 4, 5, 1, 1, 1)},
        {
            "images": (LONG, 1, 1, 2, 1, 1, 1),
            "channels": (1, LONG, 1, 2, 1, 1, 1),
            "rows": (1, 1, LONG, 1, 1, 2**10, 1),
            "columns": (1, 1, 1, LONG, 1, 1, 2**10),
        },
        _draw,
    ),
    {
        r"input2 has shape \(2, 3, 4, 4\); expected": {1: torch.ones(2, 3, 4, 4).double()},
        "max_displacement is -1": {2: -1},
    },
    features=("input1", "input2"),
    batched=("input1", "input2"),
)
layer = LayerRecord(cvops.Correlation, (3, 1, 2, 1), random_maps(4, 4), is_one_fx_node=True)
