from __future__ import annotations

import torch

from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    length,
    uniform,
)


def _arguments(sizes: tuple[int, ...]) -> Args:
    """From (H, W, E). With no embedding, rows go first."""
    *sides, depth = sizes
    labels = uniform(0, -30, 4, *sides).clamp(min=0).int()
    vectors = (
        (uniform(3, 0, 1, *sides, depth), uniform(4, 0, 1, 4, depth)) if depth else (None, None)
    )
    return (
        labels,
        (uniform(1, 0, 1, *sides) < 0.8).byte(),
        (uniform(2, 0, 1, *sides) < 0.8).byte(),
        *vectors,
        0.83,
        not depth,
    )


record = record_of(
    "flood_labels",
    _arguments,
    Cases(
        {"by embeddings": (20, 30, 3), "freely": (31, 17, 0)},
        {"small": (4, 5, 2), "larger": (7, 9, 3)},
        {"no rows": (0, 5, 2)},
        {"rows": (LONG, 1, 0), "columns": (1, LONG, 1)},
        lambda random: (length(random, 20), length(random, 20), length(random, 4, 0)),
    ),
    {
        "one of embedding and means is None": {4: None},
        r"seeds has shape \(4, 4\)": {1: torch.ones(4, 4).byte()},
    },
)
