from __future__ import annotations

from random import Random

import torch

import cvops
from cvops import tin_shift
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


def _arguments(sizes: tuple[int, int, int, int, int]) -> Args:
    """From (N, T, C, HW, G). Some shifts leave the clip."""
    clips, frames, *_, groups = sizes
    shift = uniform(1, -frames - 0.5, frames + 0.5, clips, groups).round().int()
    return uniform(0, -1, 1, *sizes[:4]), shift


_CASES = {
    "odd blocks": (3, 4, 9, 7, 3),
    "single elements": (5, 6, 4, 1, 4),
    "pairs": (3, 5, 4, 3, 2),
    "wide blocks": (2, 8, 16, 1568, 4),
    "one frame": (4, 1, 4, 8, 2),
}
_SMOOTH = {"small": (2, 3, 8, 5, 4), "larger": (3, 5, 12, 2, 4)}
_EMPTY = {"no clips": (0, 3, 4, 5, 2), "no frames": (2, 0, 4, 5, 2), "no pixels": (2, 3, 4, 0, 2)}

_EXTREME = {
    "clips": (LONG, 2, 2, 1, 2),
    "frames": (2, LONG, 2, 1, 2),
    "channels": (2, 2, LONG, 1, 1),
    "groups": (2, 2, LONG, 1, LONG),
    "pixels": (2, 2, 2, LONG, 2),
}


def _draw_sizes(random: Random) -> tuple[int, int, int, int, int]:
    groups = length(random, 4)
    channels = groups * length(random, 9)
    return length(random, 3, 0), length(random, 9), channels, length(random, 300), groups


def _invalid() -> list[Invalid]:
    input, shift = args = _arguments((2, 3, 6, 5, 3))
    changes: dict[str, Change] = {
        r"input has shape \(2, 3, 6, 5, 1\); expected \(N, T, C, HW\)": {0: input[..., None]},
        r"shift has shape \(1, 3\); expected \(N=2, G\)": {1: shift[:1]},
        "shift has dtype torch.float32; expected torch.int32": {1: shift.float()},
        "input has 5 channels; expected a positive multiple of shift's G=3": {0: input[:, :, 1:]},
        "input has 0 channels": {0: input[:, :, :0]},
        "multiple of shift's G=0": {1: shift[:, :0]},
    }
    return mistakes(args, changes)


record = OpRecord(
    "tin_shift",
    tin_shift,
    samples(_CASES, _arguments),
    samples(_SMOOTH, _arguments),
    samples(_EMPTY, _arguments),
    _invalid,
    features=("input",),
    draw=drawn(_draw_sizes, _arguments),
    batched=("input", "shift"),
    extreme=extremes(_EXTREME, _arguments),
)


layer = LayerRecord(
    cvops.TINShift, (), lambda n: (torch.randn(n, 3, 4, 5), torch.randint(-1, 2, (n, 2)))
)
