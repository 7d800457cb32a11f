from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random
from typing import Any

import torch
import torch.nn.functional as F

import cvops
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    drawn,
    extremes,
    flag,
    length,
    made_wild,
    mistakes,
    samples,
    uniform,
)

Pair = tuple[int, int]


@dataclass(frozen=True)
class Case:
    batch: int = 2
    sides: Pair = 5, 6
    groups: int = 2
    channels: int = 8  # of a group
    kernel: Pair = 3, 3
    stride: Pair = 1, 1
    padding: Pair = 1, 1
    dilation: Pair = 1, 1
    scale: float = 1.0
    remove_center: bool = False
    reach: float = 2.5
    wild: bool = False


def dcnv3_arguments(case: Case) -> Args:
    """With a scale of 1 or 2, samples keep 0.05 pixels from any kink."""
    window = case.kernel, case.stride, case.padding, case.dilation
    sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(case.sides, *window)]
    taps = case.kernel[0] * case.kernel[1] - case.remove_center
    size = case.batch, *sides, case.groups * taps
    offset = uniform(1, -case.reach, case.reach, *size[:3], 2 * size[3]).floor()
    offset = (
        offset + uniform(2, 0.05, 0.45, *offset.shape) + uniform(3, 0, 1, *offset.shape).round() / 2
    )
    input = uniform(0, -1, 1, case.batch, *case.sides, case.groups * case.channels)
    mask = uniform(4, -1, 1, *size) / max(taps, 1) ** 0.5
    offset = made_wild(offset, 5) if case.wild else offset
    return input, offset, mask, *window, case.groups, case.scale, case.remove_center


def dcnv4_arguments(case: Case) -> Args:
    input, offset, mask, *window = dcnv3_arguments(case)
    by_group = [x.unflatten(3, (case.groups, x.shape[3] // case.groups)) for x in (offset, mask)]
    packed = torch.cat(by_group, 4).flatten(3)
    return input, F.pad(packed, (0, -packed.shape[3] % 8), value=7), *window


_LARGE = Case(sides=(37, 22), groups=4, channels=16)
_CASES = {
    **{f"{d} channels": Case(channels=d) for d in (1, 3, 8, 16, 32, 71, 200)},
    **{f"large, {d} channels": replace(_LARGE, channels=d) for d in (5, 8, 16, 32, 72)},
    "one of everything": Case(1, (1, 1), 1, 1, (1, 1), padding=(0, 0)),
    "batch of 65": Case(batch=65, groups=3),
    "no centre, stretched": replace(_LARGE, remove_center=True, scale=2.0),
    "uneven window": Case(2, (9, 14), 3, 4, (2, 5), (2, 1), (0, 3), (3, 2), 2.0, True),
    "large uneven window": Case(3, (41, 50), 3, 4, (4, 3), (1, 2), (2, 0), (1, 3), 1.0, True),
    "sparse": Case(sides=(150, 131), stride=(5, 7), groups=4),
    "far offsets": replace(_LARGE, reach=40),
    "wild offsets": Case(wild=True),
    "many wild offsets": replace(_LARGE, wild=True),
    "one long image": Case(1, (40, 45), 1, 16),
}
_SMOOTH = {"small": Case(2, (3, 2), 2, 2, (2, 2)), "larger": Case(3, (4, 3), 2, 3, (2, 2))}
_EMPTY = {
    "images": Case(batch=0),
    "channels": Case(channels=0),
    "taps": Case(kernel=(1, 1), remove_center=True),
    "rows": Case(sides=(0, 3), padding=(2, 1)),
}
_TINY = Case(1, (1, 1), 1, 2, (1, 1), padding=(0, 0))
_EXTREME = {
    "batch": replace(_TINY, batch=LONG),
    "groups": replace(_TINY, groups=LONG),
    "channels": replace(_TINY, channels=LONG),
    "rows": replace(_TINY, sides=(LONG, 1), reach=0),
    "columns": replace(_TINY, sides=(1, LONG), reach=0),
    "largest kernel": replace(_TINY, kernel=(1024, 9), padding=(512, 4)),
    "largest stride and padding": replace(_TINY, stride=(2**21 - 1, 2**22), padding=(2**21 - 1, 0)),
    "most channels": replace(_TINY, channels=2**18 - 1),
    "beyond the channels": replace(_TINY, channels=2**18),
}


def _draw(random: Random) -> Case:
    def pair(highest: int, lowest: int = 1) -> Pair:
        return length(random, highest, lowest), length(random, highest, lowest)

    kernel, padding, dilation = pair(4), pair(3, 0), pair(3)
    axes = zip(pair(24, 0), kernel, padding, dilation)
    rows, columns = (max(n, d * (k - 1) + 1 - 2 * p) for n, k, p, d in axes)
    sizes = length(random, 3), (rows, columns), length(random, 4), length(random, 40)
    window = kernel, pair(3), padding, dilation
    scale = random.choice([1.0, 2.0])
    return Case(*sizes, *window, scale=scale, remove_center=flag(random), wild=flag(random))


def _invalid(args: Args, own: dict[str, Change]) -> list[Invalid]:
    first = len(args) - 7
    return mistakes(
        args,
        {
            r"input has shape \(2, 30, 16\); expected \(N, H, W, C\)": {0: args[0].flatten(1, 2)},
            "input has dtype torch.int64": {0: args[0].long()},
            r"kernel_size is \(0, 3\); expected 2 values from 1 to 1024": {first: (0, 3)},
            r"stride is \(1, 0\)": {first + 1: (1, 0)},
            r"has shape \(2, 5, 6, \d+\); expected \(N=2, Ho=3, Wo=3,": {first + 1: (2, 2)},
            r"padding is \(-1, 1\)": {first + 2: (-1, 1)},
            "a side of the padded input is 4194309; expected": {first + 2: (2**21, 1)},
            "input is 7; expected from the dilated kernel's 9": {first + 3: (4, 1)},
            "groups is 3; expected a positive divisor of input's C=16": {first + 4: 3},
            "offset_scale is nan": {first + 5: torch.nan},
            **own,
        },
    )


def _invalid_v3() -> list[Invalid]:
    args = dcnv3_arguments(Case())
    return _invalid(
        args,
        {
            r"offset has shape .*expected .*2\*G\*T=36\)": {1: args[2]},
            r"mask has shape .*expected .*G\*T=18\)": {2: args[1]},
        },
    )


def _invalid_v4() -> list[Invalid]:
    args = dcnv4_arguments(Case())
    return _invalid(args, {r"offset_mask has shape .*up to 8=56\)": {1: args[1][..., :54]}})


def _record(op: str, arguments: Any, invalid: Any, *geometry: str) -> OpRecord:
    return OpRecord(
        op,
        getattr(cvops, op),
        samples=samples(_CASES, arguments),
        smooth=samples(_SMOOTH, arguments),
        empty=samples(_EMPTY, arguments),
        invalid=invalid,
        features=("input",),
        extreme=extremes(_EXTREME, arguments),
        draw=drawn(_draw, arguments),
        batched=("input", *geometry),
    )


records = [
    _record("dcnv3", dcnv3_arguments, _invalid_v3, "offset", "mask"),
    _record("dcnv4", dcnv4_arguments, _invalid_v4, "offset_mask"),
]
layers = [
    LayerRecord(
        cvops.DCNv3,
        (8, 3, None, 1, 1, 1, 2, 1.0, "GELU", "LN", True),
        lambda count: (torch.randn(count, 5, 6, 8),),
    ),
    LayerRecord(
        cvops.DCNv4,
        (8, 3, 1, 1, 1, 2, 1.0, 3, True),
        lambda count: (torch.randn(count, 25, 8),),
    ),
]
