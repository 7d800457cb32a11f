"""Launchers of the ops that build rulebooks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.python.sparse.tables import submanifold_geometry
from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import LazyKernels, ceil_div, launch
from cvops.registry import operators

kernels = LazyKernels("sparse._rulebook_kernels")

Ints = Sequence[int]


def _four_sides(shape: Ints) -> Ints:
    return (*shape, 1, 1, 1)[:4]


class _Sites:
    """A hash set for at most `count` sites of a grid, with room for their rows if it `has_rows`."""

    def __init__(self, like: Tensor, count: int, batch: int, shape: Ints, has_rows: bool) -> None:
        self.batch, self.shape = batch, shape
        # The set is at most half full. Without rows, `count` is only a bound, and usually far off.
        self.bits = max(2 * count if has_rows else 3 * count // 2, 1).bit_length()
        self.slots = like.new_full(((1 + has_rows) << self.bits,), -1, dtype=torch.int64)

    def keys(self) -> Tensor:
        return self.slots[: 1 << self.bits]

    def search(
        self,
        step: str,
        indices: Tensor,
        geometry: Sequence[Ints],
        is_transposed: bool = True,
        table: Tensor | None = None,
        owners: Tensor | None = None,
    ) -> None:
        kernel, stride, padding, dilation = map(tuple, geometry)
        launch(
            kernels.search,
            (ceil_div(len(indices) * math.prod(kernel), 256),),
            *(indices, self.slots, table, owners, len(indices), self.bits),
            *(self.batch, *_four_sides(self.shape)),
            STEP=step,
            TAPS=math.prod(kernel),
            KERNEL=kernel,
            STRIDE=stride,
            PADDING=padding,
            DILATION=dilation,
            IS_TRANSPOSED=is_transposed,
            BLOCK=256,
            num_warps=2,
        )

    def neighbours(self, indices: Tensor, kernel: Ints, dilation: Ints) -> tuple[Tensor, Tensor]:
        table = indices.new_empty(len(indices), math.prod(kernel), dtype=torch.int32)
        owners, geometry = table.new_empty(len(indices)), submanifold_geometry(kernel, dilation)
        self.search("look up", indices, geometry, table=table, owners=owners)
        return table, owners


def _input_sites(indices: Tensor, batch: int, shape: Ints) -> _Sites:
    sites, ones = _Sites(indices, len(indices), batch, shape, has_rows=True), [1] * len(shape)
    for step in "add", "claim":
        sites.search(step, indices, submanifold_geometry(ones, ones))
    return sites


def _submanifold_rulebook(
    indices: Tensor, batch: int, shape: Ints, kernel: Ints, dilation: Ints
) -> tuple[Tensor, Tensor]:
    indices = indices.contiguous()
    return _input_sites(indices, batch, shape).neighbours(indices, kernel, dilation)


def _regular_rulebook(
    indices: Tensor, batch: int, shape: Ints, out_shape: Ints, *rest: Any
) -> tuple[Tensor, ...]:
    """Returns the output sites, the rulebook, the owners and the rows that are not owners."""
    *geometry, is_transposed = rest
    indices, (kernel, stride, _, dilation) = indices.contiguous(), geometry
    # A strided kernel joins an input to an output only at every so many taps along an axis.
    periods = [1 if is_transposed else s // math.gcd(s, d) for s, d in zip(stride, dilation)]
    pairs = len(indices) * math.prod(map(ceil_div, kernel, periods))
    count = min(pairs, batch * math.prod(out_shape))
    outputs = _Sites(indices, count, batch, out_shape, has_rows=False)
    outputs.search("add", indices, geometry, is_transposed)
    inputs = _input_sites(indices, batch, shape)

    owners = torch.arange(len(indices), dtype=torch.int32, device=indices.device)
    repeats, distinct = owners.new_empty(0), (inputs.keys() >= 0).sum()
    keys = outputs.keys()[outputs.keys() >= 0]
    if int(distinct) < len(indices):
        operators()["sparse_site_map"].check_values(indices, batch, shape)
        rows, owners = owners, inputs.neighbours(indices, *[[1] * len(shape)] * 2)[1]
        repeats = rows[owners != rows]

    keys = (keys.int() if batch * math.prod(out_shape) <= 2**31 else keys).sort()[0]
    out_indices = owners.new_empty(len(keys), indices.shape[1])
    arguments = keys, out_indices, len(keys), *_four_sides(out_shape)
    launch(kernels.unravel, (ceil_div(len(keys), 512),), *arguments, AXES=len(shape), BLOCK=512)
    table = owners.new_empty(len(keys), math.prod(kernel))
    inputs.search("look up", out_indices, geometry, not is_transposed, table)
    return out_indices, table, owners, repeats


def reverse_rulebook(table: Tensor, sources: Tensor, owners: Tensor | None = None) -> Tensor:
    """Returns the output row that each of the len(sources) input rows feeds at each tap."""
    rows, taps = table.shape
    result = table.new_full((len(sources), taps), -1)
    arguments = table.contiguous(), result, owners, rows, len(sources)
    launch(kernels.reverse, (ceil_div(rows * taps, 1024),), *arguments, TAPS=taps, BLOCK=1024)
    return result


def sort_by_tap_mask(table: Tensor) -> Tensor:
    """Returns an order of the rows that puts those with the same taps together."""
    (rows, taps), keys = table.shape, table.new_empty(len(table))
    arguments = table.contiguous(), keys, rows
    launch(kernels.order_keys, (ceil_div(rows, 64),), *arguments, TAPS=taps, BLOCK=64)
    return keys.sort(stable=True)[1].int()


backend.register("sparse_neighbour_map", _submanifold_rulebook)
backend.register("sparse_site_map", _regular_rulebook)
backend.register("sparse_reverse", reverse_rulebook)
backend.register("sparse_order", sort_by_tap_mask)
