from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from cvops.backends.python.sparse.tables import find_neighbours
from cvops.ops.sparse import _epilogue, _moving, _sum_pool, _tables
from cvops.testing.record import OpRecord
from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import (
    LONG,
    Args,
    Change,
    flag,
    length,
    uniform,
)


@dataclass(frozen=True)
class Grid:
    """Its rows often repeat a site."""

    rows: int = 40
    shape: tuple[int, ...] = (4, 5, 6)
    kernel: int | tuple[int, ...] = 3
    stride: int = 2
    padding: int = 1
    dilation: int = 1
    transposed: bool = False
    batch: int = 2
    channels: int = 3
    outputs: int = 4
    spread: int = 2**30  # of the sites, along each axis

    def sites(self) -> Args:
        limits = torch.tensor([self.batch, *self.shape])
        back = (uniform(0, 0, 1, self.rows, len(limits)) * limits.clamp(max=self.spread)).long()
        return (
            (limits - 1 - back).to(torch.int64 if self.rows % 2 else torch.int32),
            self.batch,
            self.shape,
        )

    def each(self, *values: Any) -> list[tuple[int, ...]]:
        return [x if isinstance(x, tuple) else (x,) * len(self.shape) for x in values]


def _for_neighbours(grid: Grid) -> Args:
    return *grid.sites(), *grid.each(grid.kernel, grid.dilation)


def _for_sites(grid: Grid) -> Args:
    out_shape = tuple(
        x * grid.stride if grid.transposed else x // grid.stride + 1 for x in grid.shape
    )
    geometry = grid.each(grid.kernel, grid.stride, grid.padding, grid.dilation)
    return *grid.sites(), out_shape, *geometry, grid.transposed


def _for_dense(grid: Grid) -> Args:
    return uniform(1, -1, 1, grid.rows, grid.channels), *grid.sites(), not grid.transposed


def _for_convolution_on_sites(grid: Grid) -> Args:
    """The table is found by the Python backend's kernel, unseen by any spy or forced backend."""
    indices, batch, shape, kernel, dilation = _for_neighbours(grid)
    table, owners = find_neighbours(indices, batch, shape, kernel, dilation)
    taps, inputs = table.shape[1], grid.channels
    weight = uniform(1, -1, 1, taps, inputs, grid.outputs) / math.sqrt(inputs)
    bias = uniform(4, -1, 1, grid.outputs) if grid.rows else None
    order = uniform(5, 0, 1, grid.rows).argsort().int() if grid.transposed else None
    features, compared = uniform(0, -1, 1, grid.rows, inputs), (indices, indices.long())
    on_sites = owners, *(compared if grid.padding else (None, None))
    weight, outputs_first = weight.unflatten(0, kernel), grid.channels % 3 != 0
    weight = weight.movedim(-1, 0).contiguous() if outputs_first else weight
    return features, weight, bias, table, order, taps % 2 == 1, *on_sites, outputs_first


def _for_fused_convolution(grid: Grid) -> Args:
    features, weight, bias, table, order, _, _, *on_sites = _for_convolution_on_sites(grid)
    norm = [uniform(6 + i, 0.5, 2, grid.outputs) if i < 2 * grid.stride else None for i in range(4)]
    residual = uniform(10, -1, 1, grid.rows, grid.outputs) if grid.dilation == 1 else None
    steps = (
        *(norm if grid.rows % 7 else [None] * 4),
        1e-3,
        residual,
        (0.0, 0.25, 1.0)[grid.rows % 3],
    )
    return features, weight, bias, table, order, *on_sites, *steps


def _draw_grid(random: Random) -> Grid:
    axes = random.randint(1, 4)
    shape, kernel = (tuple(length(random, x) for _ in range(axes)) for x in (9, 4))
    steps = length(random, 3), length(random, 2, 0), length(random, 2)
    return Grid(
        length(random, 300, 0),
        shape,
        kernel,
        *steps,
        flag(random),
        length(random, 3),
        length(random, 40),
    )


_GRIDS = {
    "three axes": Grid(),
    "one axis": Grid(21, (30,), 5, 3, 2, transposed=True),
    "even, dilated": Grid(61, (9, 8), (2, 3), 1, 0, 2, channels=35),
    "four axes": Grid(300, (3, 4, 5, 6), (1, 3, 3, 3), 3, transposed=True),
    "many rows": Grid(3000, (9, 30, 40), channels=17),
}
_SMOOTH_GRIDS = {
    "small": Grid(6, (2, 3), channels=2, outputs=7),
    "larger": Grid(10, (2, 3), channels=5, outputs=8),
}
_CONVOLVED_GRIDS = _GRIDS | {
    "no shared site": Grid(30, (900, 900), channels=40, outputs=70),
    "wide": Grid(700, (6, 7, 8), transposed=True, channels=72, outputs=128),
    "one site": Grid(500, spread=1, channels=16, outputs=16),
    "one and a half stages a tap": Grid(1000, (9, 10, 11), channels=96, outputs=96),
}
_EXTREME_GRIDS = {
    "rows": Grid(LONG, (40, 50, 60)),
    "one site": Grid(LONG, spread=1),
    "scenes": Grid(999, (2,), batch=LONG),
    "channels": Grid(3, (2,), channels=LONG),
}
_HUGE = {
    "2^61 cells": Grid(500, (2**20,) * 3, spread=7),
    "2^31 cells": Grid(3000, (500, 700, 400), transposed=True, spread=12),
    "taps": Grid(9, (200,), 2**16, padding=2**14),
}


def _record(
    op: Any, arguments: Callable[[Any], Args], changes: dict[str, Change], cases: Any, **more: Any
) -> OpRecord:
    features = op.argument_names[: 3 if "weight" in op.argument_names else 1]
    by_table = op.differentiable and "table" in op.argument_names
    batched: tuple[str, ...] = ("table",) if by_table else ()
    if "owners" in op.argument_names:
        batched = "features", "table", "owners", "indices", "expected_indices"
    return record_of(
        op.name, arguments, Cases(*cases), changes, features=features, batched=batched, **more
    )


def _on_grids(
    op: Any, arguments: Callable[[Grid], Args], changes: dict[str, Change], huge: Any
) -> OpRecord:
    place, small = op.argument_names.index("indices"), arguments(_SMOOTH_GRIDS["small"])
    changes = {
        r"indices has shape \(6, 2\); expected \(N, 1 \+ axes=3\)": {place: torch.ones(6, 2).int()},
        r"spatial_shape is \(2, 0\); expected 2 values from 1": {place + 2: (2, 0)},
        **changes,
    }
    outside = {
        rf"indices has \[0, 0, {x}\] in row 0; expected at least 0 and less than batch_size": {
            place: torch.cat([torch.tensor([[0, 0, x]]), small[place][1:]])
        }
        for x in (-1, 3, 2**32)
    }
    cases = _GRIDS | huge, _SMOOTH_GRIDS, {"no sites": Grid(0)}, _EXTREME_GRIDS | huge, _draw_grid
    return _record(op, arguments, changes, cases, bad_values=outside)


@dataclass(frozen=True)
class Layer:
    sources: int = 9
    rows: int = 7  # unless it is symmetric
    inputs: int = 3
    outputs: int = 4
    taps: int = 3
    symmetric: bool = False
    ordered: bool = False
    whole: bool = False  # with ties, and no bias
    share: float = 0.4  # of the entries that are pairs

    def table(self) -> Tensor:
        rows = self.sources if self.symmetric else self.rows
        count = max(rows, self.sources, 1)
        table = (uniform(2, 0, 1, count, 1).argsort(0)[:rows] + torch.arange(self.taps)) % count
        table[:1] = -1  # so that this row may be repeated
        table[(uniform(3, 0, 1, rows, self.taps) > self.share) | (table >= self.sources)] = -1
        if self.symmetric:
            half = self.taps // 2
            table[:, half:] = -1
            if self.taps % 2:
                table[:, half] = torch.arange(rows)
            outputs, taps = (table[:, :half] >= 0).nonzero().unbind(1)
            table[table[outputs, taps], self.taps - 1 - taps] = outputs
        return table.int()


def _for_convolution(layer: Layer) -> Args:
    table, sizes = layer.table(), (layer.taps, layer.inputs, layer.outputs)
    weight = uniform(1, -1, 1, *sizes) / math.sqrt(max(layer.inputs, 1))
    has_bias = not layer.whole and layer.sources * layer.inputs > 0
    bias = uniform(4, -1, 1, layer.outputs) if has_bias else None
    order = uniform(5, 0, 1, len(table)).argsort().int() if layer.ordered else None
    return (
        uniform(0, -1, 1, layer.sources, layer.inputs),
        weight,
        bias,
        table,
        order,
        layer.symmetric,
    )


def _for_pooling(layer: Layer) -> Args:
    features = uniform(0, -2, 4, layer.sources, layer.inputs)
    return features.round() if layer.whole else features, layer.table()


def _for_reverse(layer: Layer) -> Args:
    return layer.table(), torch.zeros(layer.sources, 2, dtype=torch.int32)


def _draw_layer(random: Random) -> Layer:
    sizes = length(random, 200, 0), length(random, 200, 0), length(random, 80), length(random, 80)
    flags = flag(random), flag(random), flag(random)
    return Layer(*sizes, length(random, 40), *flags, random.choice([0.02, 0.4, 1]))


_LAYERS = {
    "tiny": Layer(),
    "four taps a step": Layer(70, 50, 4, 16, 27, whole=True),
    "two taps a step": Layer(1100, 0, 16, 8, 9, True, True),
    "few pairs": Layer(90, 2100, 32, 32, 5, share=0.02, ordered=True, whole=True),
    "wide": Layer(150, 0, 72, 128, 3, True, True, share=0.9),
    "one panel": Layer(700, 600, 64, 56, 4, share=0.7),
    "odd widths": Layer(40, 45, 35, 131, 2, share=0.9),
    "many taps": Layer(60, 0, 8, 5, 75, True),
}
_SMOOTH_LAYERS = {"small": Layer(5, 4, 2, 6, share=0.7), "larger": Layer(9, 7, 4, 8, share=0.7)}
_EMPTY_LAYERS = {"no outputs": Layer(rows=0), "no inputs": Layer(0), "no channels": Layer(inputs=0)}
_EXTREME_LAYERS = {
    "rows": Layer(LONG, 0, 5, 9, 9, True),
    "sources": Layer(LONG, 3),
    "inputs": Layer(5, 4, LONG, 2),
    "outputs": Layer(5, 4, 2, LONG),
    "taps": Layer(3, 3, 2, 2, 2**11),
}
_ON_LAYERS = _LAYERS, _SMOOTH_LAYERS, _EMPTY_LAYERS, _EXTREME_LAYERS, _draw_layer
_ON_TABLES = _LAYERS, _SMOOTH_LAYERS, {"no rows": Layer(0, 0)}, _EXTREME_LAYERS, _draw_layer
_WIDE_TABLE = torch.zeros(4, 3, dtype=torch.int64)
_NO_TAPS: dict[str, Change] = {r"kernel_size is \(0, 3\); expected 2 values from 1": {3: (0, 3)}}

records = [
    _on_grids(_tables.sparse_neighbour_map, _for_neighbours, _NO_TAPS, _HUGE),
    _on_grids(_tables.sparse_site_map, _for_sites, {r"stride is \(1, 0\)": {5: (1, 0)}}, _HUGE),
    _on_grids(_moving.sparse_to_dense, _for_dense, {}, {}),
    _record(
        _tables.sparse_reverse,
        _for_reverse,
        {"table has dtype torch.int64": {0: _WIDE_TABLE}},
        _ON_TABLES,
    ),
    _record(
        _tables.sparse_order,
        lambda x: (x.table(),),
        {"table has dtype torch.int64": {0: _WIDE_TABLE}},
        _ON_TABLES,
    ),
    *(
        _record(op, _for_pooling, {"table has dtype torch.int64": {1: _WIDE_TABLE}}, _ON_LAYERS)
        for op in (_moving.sparse_maximum, _moving.sparse_max_pool)
    ),
    _record(
        _sum_pool.sparse_sum_pool,
        lambda x: (*_for_pooling(x), not x.whole),
        {"table has dtype torch.int64": {1: _WIDE_TABLE}},
        _ON_LAYERS,
    ),
    _record(
        _moving.sparse_conv_on_sites,
        _for_convolution_on_sites,
        {
            r"owners has shape \(2,\); expected \(N=6\)": {6: torch.zeros(2, dtype=torch.int32)},
            "one of indices and expected_indices is None": {8: None},
        },
        (_CONVOLVED_GRIDS, _SMOOTH_GRIDS, {"no sites": Grid(0)}, _EXTREME_GRIDS, _draw_grid),
        uses_tensor_cores=True,  # on the sum of a shared site's gradients
    ),
    record_of(
        _epilogue.sparse_conv_fused.name,
        _for_fused_convolution,
        Cases(_CONVOLVED_GRIDS, _SMOOTH_GRIDS, {"no sites": Grid(0)}, _EXTREME_GRIDS, _draw_grid),
        {
            "mean is given; expected both mean and variance": {9: None},
            r"residual has shape \(6, 1\); expected \(M=6, O=7\)": {13: torch.ones(6, 1).double()},
        },
        features=("features", "weight", "bias", "residual"),
    ),
    _record(
        _moving.sparse_conv,
        _for_convolution,
        {
            r"weight has shape \(3, 3, 6\); expected \(K=3, I=2, O\)": {
                1: torch.ones(3, 3, 6).double()
            },
            r"features has shape \(5, 2\); expected \(N=4, C\)": {5: True},
        },
        _ON_LAYERS,
    ),
]
