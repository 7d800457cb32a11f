from __future__ import annotations

from random import Random

import torch

import cvops
from cvops import masked_conv2d
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    drawn,
    extremes,
    length,
    mistakes,
    samples,
    uniform,
)


def _arguments(sizes: tuple[int, ...]) -> Args:
    """From (N, C, H, W, O, kh, kw), padded to keep the size."""
    images, channels, height, width, outputs, *kernel = sizes
    mask, weight = (
        uniform(1, -1, 2, images, height, width),
        uniform(2, -1, 1, outputs, channels, *kernel),
    )
    bias = uniform(3, -1, 1, outputs) if channels else None
    return uniform(0, -1, 1, *sizes[:4]), mask, weight, bias, tuple(side // 2 for side in kernel)


_CASES = {
    "usual": (1, 16, 7, 9, 12, 3, 3),
    "deep": (2, 136, 7, 9, 40, 3, 3),
    "wide": (2, 19, 5, 211, 17, 3, 1),
    "one tap": (2, 5, 4, 3, 7, 1, 1),
    "uneven": (2, 3, 4, 6, 9, 1, 5),
}
_SMOOTH = {"small": (2, 2, 3, 4, 3, 3, 3), "larger": (3, 4, 5, 6, 2, 3, 3)}
_EMPTY = {"no images": (0, 2, 3, 4, 3, 3, 3), "no channels": (2, 0, 3, 4, 3, 3, 3)}

_EXTREME = {
    "images": (LONG, 1, 1, 2, 1, 1, 1),
    "channels": (1, LONG, 1, 2, 1, 1, 1),
    "rows": (1, 1, LONG, 1, 1, 3, 1),
    "columns": (1, 1, 1, LONG, 1, 1, 3),
    "outputs": (1, 1, 1, 2, LONG, 1, 1),
}


def _draw_sizes(random: Random) -> tuple[int, ...]:
    kernel = random.choice([1, 3, 5]), random.choice([1, 3, 5])
    return *(length(random, highest) for highest in (3, 17, 12, 12, 17)), *kernel


def _invalid() -> list[Invalid]:
    _, _, weight, bias, _ = args = _arguments(_SMOOTH["small"])
    changes: dict[str, Change] = {
        r"mask has shape \(2, 3, 4\); expected \(N=2, Ho=1, Wo=2\)": {4: (0, 0)},
        r"weight has shape \(3, 1, 3, 3\); expected \(O, C=2, kh, kw\)": {2: weight[:, 1:]},
        r"bias has shape \(2,\); expected \(O=3\)": {3: bias[1:]},
        r"padding is \(-1, 1\); expected 2 values from 0": {4: (-1, 1)},
    }
    return mistakes(args, changes)


record = OpRecord(
    "masked_conv2d",
    masked_conv2d,
    samples(_CASES, _arguments),
    samples(_SMOOTH, _arguments),
    samples(_EMPTY, _arguments),
    _invalid,
    features=("features",),
    draw=drawn(_draw_sizes, _arguments),
    batched=("features", "mask"),
    extreme=extremes(_EXTREME, _arguments),
)


layer = LayerRecord(
    cvops.MaskedConv2d, (4, 6, 3, 1, 1), lambda n: (torch.randn(n, 4, 5, 6), torch.randn(n, 5, 6))
)
