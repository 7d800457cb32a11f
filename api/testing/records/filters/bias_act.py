from __future__ import annotations

from dataclasses import dataclass
from random import Random

import torch

import cvops
from cvops import bias_act
from cvops.compat import stylegan2
from cvops.testing.record import Invalid, LayerRecord, OpRecord
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    channels_last,
    drawn,
    extremes,
    length,
    mistakes,
    random_maps,
    samples,
    uniform,
)

ACTIVATIONS = "linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...] = (2, 5, 3, 7)
    act: str = "lrelu"
    dim: int | None = 1
    clamp: float | None = None
    channels_last: bool = False


def arguments(case: Case) -> Args:
    """Sums stay 0.05 from zero, where there is a kink."""
    input = uniform(0, 0.3, 3, *case.shape) * uniform(1, -1, 1, *case.shape).sign()
    bias = None if case.dim is None else uniform(2, -0.25, 0.25, case.shape[case.dim])
    input = channels_last(input) if case.channels_last else input
    return input, bias, case.dim or 0, case.act, -0.3, 1.3, case.clamp


_CASES = {
    **{act: Case(act=act) for act in ACTIVATIONS},
    **{f"clamped {act}": Case((2, 6, 33, 35), act, clamp=0.9) for act in ACTIVATIONS},
    "long runs": Case((2, 3, 72, 128)),
    "long odd runs": Case((2, 3, 67, 131), "swish"),
    "channels last": Case((3, 16, 30, 31), channels_last=True),
    "three channels last": Case((2, 3, 5, 41, 43), "tanh", channels_last=True),
    "a wide matrix": Case((5, 2051)),
    "the first axis": Case((4, 3, 300), dim=0),
    "the last axis": Case((4, 3, 6), dim=-1),
    "another axis of channels last": Case((2, 8, 3, 5), dim=2, channels_last=True),
    "one channel": Case((3, 1, 5)),
    "no bias": Case((9001,), dim=None),
    "a scalar": Case((), "elu", dim=None),
}
_SMOOTH = {"small": Case((2, 3, 4), "selu"), "larger": Case((3, 4, 5), "selu")}
_EMPTY = {
    "no images": Case((0, 3, 4)),
    "no channels": Case((2, 0, 4)),
    "no pixels": Case((2, 3, 0)),
}

_EXTREME = {
    "images": Case((LONG, 2, 3)),
    "channels": Case((2, LONG, 3)),
    "pixels": Case((2, 3, LONG)),
    "most biases": Case((2, 2**18 - 1)),
    "beyond the biases": Case((2, 2**18)),
    "twelve axes": Case((2,) * 12, dim=9),
}


def _draw_case(random: Random) -> Case:
    longest = random.choice([(9000,), (300, 300), (9, 40, 300), (4, 40, 33, 33), (3, 17, 5, 9, 9)])
    shape = length(random, longest[0], 0), *(length(random, each) for each in longest[1:])
    dim = random.choice([*range(-len(shape), len(shape)), None])
    return Case(shape, random.choice(ACTIVATIONS), dim, random.choice([None, 0.0, 0.9, 2.0]))


def _invalid() -> list[Invalid]:
    input, bias, *_ = args = arguments(Case())
    changes: dict[str, Change] = {
        "input has dtype torch.int64; expected": {0: input.long()},
        r"bias has shape \(4,\); expected \(C=5\)": {1: bias[1:]},
        r"bias has shape \(1, 5\)": {1: bias[None]},
        "dim is 4; expected an axis of input, which has 4": {2: 4},
        "dim is -5": {2: -5},
        "act is 'gelu'; expected one of linear, relu": {3: "gelu"},
        "gain is nan; expected a finite": {5: torch.nan},
        "clamp is -1.0; expected None or at least 0": {6: -1.0},
    }
    return mistakes(args, changes)


record = OpRecord(
    "bias_act",
    bias_act,
    samples(_CASES, arguments),
    samples(_SMOOTH, arguments),
    samples(_EMPTY, arguments),
    _invalid,
    features=("input",),
    draw=drawn(_draw_case, arguments),
    batched=("input",),
    extreme=extremes(_EXTREME, arguments),
)


layers = [
    LayerRecord(kind, (4,), random_maps(4))
    for kind in (cvops.FusedBiasLeakyReLU, stylegan2.FusedLeakyReLU)
]
