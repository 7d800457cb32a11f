from __future__ import annotations

import math
from dataclasses import dataclass, replace
from random import Random

import torch

from cvops.backends.python.sparse.tables import find_neighbours
from cvops.ops.sparse._grouped import sparse_grouped_conv
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import LONG, Args, flag, length, uniform
from cvops.testing.records.sparse.sparse import Grid, Layer


@dataclass(frozen=True)
class Groups:
    """A `Grid` gives a submanifold rulebook with shared sites, and a `Layer` any other."""

    rulebook: Grid | Layer
    groups: int
    inputs: int = 1  # of each group
    outputs: int = 1


def _arguments(case: Groups) -> Args:
    given, owners, compared = case.rulebook, None, (None, None)
    if isinstance(given, Layer):
        table, rows, is_symmetric = given.table(), given.sources, given.symmetric
        has_bias = not given.whole
    else:
        indices, *grid = given.sites()
        table, owners = find_neighbours(indices, *grid, *given.each(given.kernel, given.dilation))
        rows, is_symmetric, has_bias = given.rows, table.shape[1] % 2 == 1, True
        compared = (indices, indices.long()) if given.padding else compared
    features, outputs = (
        uniform(0, -1, 1, rows, case.groups * case.inputs),
        case.groups * case.outputs,
    )
    weight = uniform(1, -1, 1, table.shape[1], case.inputs, outputs) / math.sqrt(case.inputs or 1)
    bias = uniform(4, -1, 1, outputs) if has_bias and features.numel() else None
    return features, weight, bias, table, case.groups, is_symmetric, owners, *compared


def _draw(random: Random) -> Groups:
    if flag(random):
        axes = random.randint(1, 4)
        shape, kernel = (tuple(length(random, x) for _ in range(axes)) for x in (9, 4))
        rulebook: Grid | Layer = Grid(length(random, 300, 0), shape, kernel, padding=flag(random))
    else:
        rulebook = Layer(
            sources=length(random, 200, 0),
            rows=length(random, 200, 0),
            taps=length(random, 70),
            symmetric=flag(random),
            whole=flag(random),
            share=random.choice([0.02, 0.4, 1]),
        )
    widest = random.choice([1, 4, 40])
    widths = length(random, widest), length(random, widest)
    return Groups(rulebook, length(random, 160 // widest), *widths)


_SITES, _PAIRS = Grid(150), Layer(140, 300, taps=8)
_EVERY = {
    "depthwise": Groups(_SITES, 64),
    "depthwise, few channels": Groups(Grid(700, (9, 10, 11), padding=0), 3),
    "depthwise, many slabs": Groups(Layer(50, 45, taps=4, share=1), 401),
    "depthwise, many taps": Groups(Grid(200, (6, 7, 8), 5), 24),
    "one tap": Groups(Layer(70, taps=1, symmetric=True), 8, 2, 2),
    "one site": Groups(Grid(500, spread=1), 16),
    "multiplier": Groups(_PAIRS, 20, 1, 3),
    "large multiplier": Groups(replace(_PAIRS, whole=True), 3, 1, 37),
    "narrow": Groups(Grid(61, (9, 8), (2, 3), dilation=2), 34, 4, 2),
    "narrow, across packs": Groups(_SITES, 33, 3, 5),
    "wide": Groups(_SITES, 4, 16, 16),
    "wide, odd": Groups(_PAIRS, 7, 19, 21),
    "whole tiles": Groups(Layer(150, taps=3, symmetric=True), 3, 64, 128),
}
_SMOOTH = {
    "small": Groups(Layer(6, 6, share=0.7), 4, 2, 3),
    "larger": Groups(Layer(10, 10, share=0.7), 4, 1, 2),
}
_EMPTY = {
    "no sites": Groups(Grid(0), 4),
    "no outputs": Groups(Layer(rows=0), 4),
    "no inputs": Groups(Layer(0), 4),
    "no channels": Groups(Layer(), 4, 0),
}
_EXTREME = {
    "rows": Groups(Grid(LONG, (40, 50, 60)), 5),
    "one site": Groups(Grid(LONG, spread=1), 5),
    "sources": Groups(Layer(LONG, 3), 5),
    "groups": Groups(Layer(5, 4), LONG),
    "inputs": Groups(Layer(5, 4), 2, LONG),
    "outputs": Groups(Layer(5, 4), 2, 1, LONG),
    "taps": Groups(Layer(3, 3, taps=2**11), 2),
}

record = record_of(
    sparse_grouped_conv.name,
    _arguments,
    Cases(_EVERY, _SMOOTH, _EMPTY, _EXTREME, _draw),
    {
        r"features has shape \(6, 8\); expected \(N, I=4\)": {4: 2},
        "weight has 6 outputs; expected a multiple of groups=4": {1: torch.ones(3, 2, 6).double()},
        r"owners has shape \(2,\); expected \(N=6\)": {6: torch.zeros(2, dtype=torch.int32)},
        "one of indices and expected_indices is None": {7: torch.zeros(6, 3).int()},
    },
    features=("features", "weight", "bias"),
    batched=("table",),
    uses_tensor_cores=True,  # on the sum of a shared site's gradients
)
