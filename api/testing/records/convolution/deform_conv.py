from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from torch import Tensor

import cvops
from cvops.compat import dcnv2, torchvision
from cvops.ops.convolution._deform_conv import operator
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Change,
    channels_last,
    drawn,
    extremes,
    flag,
    length,
    mistakes,
    random_maps,
    samples,
    start_with_wild,
    uniform,
)


@dataclass(frozen=True)
class Case:
    map: tuple[int, ...] = (2, 4, 6, 7)
    outputs: int = 6
    kernel: tuple[int, ...] = (3, 3)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    deform_groups: int = 1
    mask: bool = True
    bias: bool = True
    channels_last: bool = False
    wild: bool = False


def arguments(case: Case) -> tuple[Any, ...]:
    """Offsets stay 0.05 from an integer, where there is a kink, unless the case is wild."""
    images, channels, *sides = case.map
    axes = zip(sides, case.kernel, case.stride, case.padding, case.dilation)
    sides = [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]
    taps = case.deform_groups * math.prod(case.kernel)
    input = uniform(0, -1, 1, *case.map)
    if case.channels_last:
        input = channels_last(input)
    offset: Tensor = uniform(1, -2, 2, images, len(sides) * taps, *sides).floor()
    if case.wild:
        start_with_wild(offset.view(-1)[::7])
    else:
        offset += uniform(2, 0.05, 0.95, *offset.shape)
    mask = uniform(3, -0.5, 1.5, images, taps, *sides) if case.mask else None
    weight = uniform(4, -0.5, 0.5, case.outputs, channels // case.groups, *case.kernel)
    bias = uniform(5, -1, 1, case.outputs) if case.bias else None
    geometry = case.stride, case.padding, case.dilation, case.groups, case.deform_groups
    return input, offset, mask, weight, bias, *geometry


VOLUME = Case((2, 8, 3, 5, 4), 4, (2, 3, 2), (1, 2, 1), (1, 0, 2), (2, 1, 1), 2, 2)
_CASES = {
    "modulated": Case(),
    "plain": Case(mask=False, bias=False),
    "each axis its own": Case(kernel=(2, 3), stride=(2, 1), padding=(0, 3), dilation=(1, 2)),
    "smaller than the kernel": Case((1, 3, 1, 2), 1, padding=(2, 1)),
    "one tap": Case((3, 16, 5, 5), 9, (1, 1), padding=(0, 0)),
    "groups that cross": Case((2, 12, 5, 6), groups=3, deform_groups=2),
    "depthwise": Case((1, 8, 9, 8), 8, groups=8),
    "narrow groups": Case((2, 80, 5, 11), 20, groups=2, deform_groups=10),
    "groups of four": Case((1, 24, 5, 6), 12, groups=6, deform_groups=2),
    "many groups of four": Case((2, 64, 5, 11), 32, groups=16, deform_groups=2),
    "many groups of eight": Case((1, 128, 3, 9), 16, (2, 3), groups=16, wild=True),
    "deep": Case((2, 136, 7, 9), 70),
    "an odd depth": Case((1, 71, 4, 5), 17, mask=False),
    "many samples": Case((3, 16, 37, 35), 8),
    "many odd samples": Case((2, 6, 33, 35), 3, deform_groups=2, mask=False),
    "many samples and no bias": Case((1, 4, 33, 35), 3, bias=False),
    "channels last": Case((2, 48, 6, 9), 24, deform_groups=2, channels_last=True),
    "few outputs": Case((2, 32, 11, 20), 64, deform_groups=2, channels_last=True, wild=True),
    "wild and whole offsets": Case(wild=True),
    "a volume": VOLUME,
    "a large volume": replace(VOLUME, map=(1, 40, 9, 23, 17), deform_groups=1, mask=False),
    "a wild volume": replace(VOLUME, map=(1, 6, 3, 5, 4), wild=True, channels_last=True),
}
_SMOOTH = {
    "small": Case((2, 4, 3, 4), 6, (2, 2), (1, 2), (0, 1), groups=2, deform_groups=2),
    "larger": Case((3, 4, 4, 7), 6, (2, 2), (1, 2), (0, 1), groups=2, deform_groups=2),
}
_EMPTY = {
    "no images": Case((0, 4, 6, 7)),
    "no channels": Case((2, 0, 6, 7), bias=False),
    "no outputs": Case(outputs=0),
    "no rows": Case((2, 4, 0, 7), padding=(2, 1), bias=False),
}

_POINTWISE = Case((1, 2, 1, 2), 2, (1, 1), padding=(0, 0))
_EXTREME = {
    "images": replace(_POINTWISE, map=(LONG, 2, 1, 2)),
    "rows": replace(_POINTWISE, map=(1, 8, LONG, 1)),
    "columns": replace(_POINTWISE, map=(1, 8, 1, LONG)),
    "groups": replace(_POINTWISE, map=(1, LONG, 1, 2), outputs=LONG, groups=LONG),
    "deformable groups": replace(_POINTWISE, map=(1, LONG, 1, 2), deform_groups=LONG),
    "most channels": replace(_POINTWISE, map=(1, 2**18 - 1, 1, 2)),
    "beyond the channels": replace(_POINTWISE, map=(1, 2**18, 1, 2)),
    "most outputs": replace(_POINTWISE, outputs=2**18 - 1),
    "most taps": replace(_POINTWISE, map=(1, 8, 64, 65), kernel=(64, 64)),
    "beyond the taps": replace(_POINTWISE, map=(1, 1, 1, 2**12 + 1), kernel=(1, 2**12 + 1)),
    "most padding": Case((1, 2, 4, 4), 2, stride=(2**27, 2**27), padding=(2**27 - 2, 2**27 - 2)),
    "most dilation": Case((1, 2, 4, 4), 2, (2, 1), padding=(2**27 - 2, 0), dilation=(2**28 - 2, 1)),
    "depthwise": Case((1, 64, 32, 32), 64, (7, 7), padding=(3, 3), groups=64),
    "a photograph": Case((1, 3, 300, 300), 2, (1, 1), padding=(0, 0)),
}


def _draw_case(random: Random) -> Case:
    rank = random.choice([2, 2, 3])
    longest_side, longest_kernel = (26, 5) if rank == 2 else (7, 3)

    def draw_axis() -> tuple[int, ...]:
        kernel, stride, dilation = (length(random, n) for n in (longest_kernel, 3, 3))
        padding = length(random, 4, 0)
        least = max(1, dilation * (kernel - 1) + 1 - 2 * padding)
        return length(random, max(least, longest_side), least), kernel, stride, padding, dilation

    sides, kernel, stride, padding, dilation = zip(*(draw_axis() for _ in range(rank)))
    groups, deform_groups = length(random, 4), length(random, 4)
    unit = math.lcm(groups, deform_groups)
    shape = length(random, 3, 0), unit * length(random, 72 // unit), *sides
    return Case(
        shape,
        groups * length(random, 40 // groups),
        kernel,
        stride,
        padding,
        dilation,
        groups=groups,
        deform_groups=deform_groups,
        mask=flag(random),
        bias=flag(random),
        wild=flag(random),
    )


def _invalid() -> list[Invalid]:
    input, offset, mask, weight, bias, *_ = args = arguments(Case())
    changes: dict[str, Change] = {
        r"input has shape \(4, 6, 7\); expected \(N, C, H, W\)": {0: input[0]},
        "input has dtype torch.int64; expected": {0: input.long()},
        r"offset has shape \(2, 2, 6, 7\); expected \(N=2, 2\*G\*K=18, Ho=6, Wo=7\)": {
            1: offset[:, :2]
        },
        r"offset has shape \(1, 18, 6, 7\)": {1: offset[:1]},
        r"offset has shape \(2, 18, 6, 7\); expected .*Ho=3": {5: (2, 1)},
        r"mask has shape \(2, 9, 6, 6\); expected \(N=2, G\*K=9, Ho=6, Wo=7\)": {2: mask[..., 1:]},
        r"weight has shape \(6, 3, 3, 3\); expected \(O, C/groups=4, kh, kw\)": {3: weight[:, 1:]},
        "weight has dtype torch.float16; expected torch.float32": {3: weight.half()},
        "expected a kernel with taps": {3: weight[:, :, :0]},
        r"bias has shape \(5,\); expected \(O=6\)": {4: bias[1:]},
        r"stride is \(0, 1\); expected 2 values from 1": {5: (0, 1)},
        r"stride is \(1,\); expected 2 or 3 values": {5: (1,)},
        r"padding is \(-1, 1\); expected 2 values from 0": {6: (-1, 1)},
        r"padding is \(1, 1000000000\); expected .* to 268435456": {6: (1, 10**9)},
        "a side of the padded input is 536870918": {6: (2**28, 1)},
        r"dilation is \(1, 1, 1\); expected 2 values": {7: (1, 1, 1)},
        r"the result's size would be \(0, 7\); expected": {7: (4, 1)},
        "groups is 3; expected a positive divisor of input's C=4": {8: 3},
        "groups is 4; expected a positive divisor of weight's O=6": {3: weight[:, :1], 8: 4},
        "deform_groups is 3; expected a positive divisor of input's C=4": {9: 3},
        "deform_groups is 0; expected a positive": {9: 0},
    }
    return mistakes(args, changes)


record = OpRecord(
    "deform_conv",
    operator,
    samples(_CASES, arguments),
    samples(_SMOOTH, arguments),
    samples(_EMPTY, arguments),
    _invalid,
    features=("input", "weight", "bias"),
    draw=drawn(_draw_case, arguments),
    batched=("input", "offset", "mask"),
    uses_tensor_cores=True,
    extreme=extremes(_EXTREME, arguments),
)


_LAYER, _SIDES_OF_A_VOLUME = (4, 6, 3, 1, 1), (3, 4, 5)
layers = [
    *(
        layer
        for form in (cvops, dcnv2)
        for layer in (
            LayerRecord(form.DeformConv2d, _LAYER, random_maps(4, 18)),
            LayerRecord(form.DeformConv2dPack, _LAYER, random_maps(4)),
            LayerRecord(form.DeformConv3d, _LAYER, random_maps(4, 81, sides=_SIDES_OF_A_VOLUME)),
            LayerRecord(form.ModulatedDeformConv2d, _LAYER, random_maps(4, 18, 9)),
            LayerRecord(form.ModulatedDeformConv2dPack, _LAYER, random_maps(4)),
        )
    ),
    LayerRecord(dcnv2.DeformConv3dPack, _LAYER, random_maps(4, sides=_SIDES_OF_A_VOLUME)),
    LayerRecord(dcnv2.DCNv2, _LAYER, random_maps(4, 18, 9)),
    LayerRecord(dcnv2.DCN, _LAYER, random_maps(4)),
    LayerRecord(torchvision.DeformConv2d, _LAYER, random_maps(4, 36, 18)),
]
