from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from cvops.testing.records.core._cases import Cases, record_of
from cvops.testing.records.core._inputs import LONG, Args, length, uniform
from cvops.testing.records.sparse.sparse import (
    _EXTREME_GRIDS,
    _GRIDS,
    _HUGE,
    _SMOOTH_GRIDS,
    Grid,
    _draw_grid,
)


def _between(grid: Grid) -> Args:
    stride = grid.stride
    shape = tuple(x * stride if grid.transposed else x // stride + 1 for x in grid.shape)
    out_indices = replace(grid, rows=grid.rows * 3 // 2, shape=shape).sites()[0].flip(0)
    geometry = grid.each(grid.kernel, stride, grid.padding, grid.dilation)
    return *grid.sites(), out_indices, shape, *geometry, grid.transposed


@dataclass(frozen=True)
class Cloud:
    """Sites in a cube of this side about the centre. They often repeat."""

    rows: int = 40
    queries: int = 30
    taps: int = 5
    columns: int = 3
    side: int = 4
    centre: int = 0
    step: int = 2

    def sites(self, seed: int, rows: int) -> Tensor:
        """Values beyond the range of int32 wrap around to its other end."""
        near = uniform(seed, -self.side / 2, self.side / 2, rows, self.columns).floor().long()
        return (near + self.centre).int()


def _for_lookup(cloud: Cloud) -> Args:
    offsets = uniform(2, -1, 2, cloud.taps, cloud.columns).floor().int()
    return cloud.sites(0, cloud.rows), cloud.sites(1, cloud.queries), offsets


def _for_distinct(cloud: Cloud) -> Args:
    return cloud.sites(0, cloud.rows), cloud.step - torch.arange(cloud.columns, dtype=torch.int32)


def _draw_cloud(random: Random) -> Cloud:
    sizes = length(random, 300, 0), length(random, 300, 0), length(random, 30), length(random, 7)
    centre = random.choice([0, -1000, 2**31])
    return Cloud(*sizes, length(random, 12), centre, length(random, 5))


_CLOUDS = Cases(
    {
        "small": Cloud(),
        "one column": Cloud(columns=1, side=50, step=7),
        "six axes": Cloud(900, 500, 9, 7, 3),
        "the ends of int32": Cloud(200, 200, 9, 2, 8, 2**31, 3),
        "all of int32": Cloud(side=2**32, step=2**31 - 1),
        "many rows": Cloud(5000, 3000, 27, 4, 12, step=4),
    },
    {"small": Cloud(6, 4, 2), "larger": Cloud(10, 7, 5)},
    {"no sites": Cloud(0, 0)},
    {
        "rows": Cloud(LONG, LONG, side=60),
        "one site": Cloud(LONG, side=0),
        "taps": Cloud(9, 3, 2**16),
        "columns": Cloud(columns=64, side=2),
    },
    _draw_cloud,
)
_WIDE, _INT64 = torch.zeros(4, 5, dtype=torch.int32), torch.zeros(4, 3, dtype=torch.int64)
_OUTSIDE = torch.tensor([[0, 0, 9]])

records = [
    record_of(
        "sparse_map_between",
        _between,
        Cases(
            _GRIDS | _HUGE, _SMOOTH_GRIDS, {"no sites": Grid(0)}, _EXTREME_GRIDS | _HUGE, _draw_grid
        ),
        {
            r"out_indices has shape \(4, 5\); expected \(M, 1 \+ axes=3\)": {3: _WIDE},
            r"out_shape is \(2,\); expected 2 values": {4: (2,)},
            r"stride is \(1, 0\)": {6: (1, 0)},
        },
        {
            r"indices has \[0, 0, 9\] in row 0": {0: _OUTSIDE},
            r"among the output sites, indices has \[0, 0, 9\] in row 0": {3: _OUTSIDE},
        },
    ),
    record_of(
        "sparse_lookup",
        _for_lookup,
        _CLOUDS,
        {
            "sites has dtype torch.int64": {0: _INT64},
            r"queries has shape \(4, 5\); expected \(M, C=3\)": {1: _WIDE},
            r"offsets has shape \(4, 5\); expected \(K, C=3\)": {2: _WIDE},
        },
    ),
    record_of(
        "sparse_distinct",
        _for_distinct,
        _CLOUDS,
        {
            "sites has dtype torch.int64": {0: _INT64},
            r"steps has shape \(5,\); expected \(C=3\)": {1: _WIDE[0]},
        },
    ),
]
