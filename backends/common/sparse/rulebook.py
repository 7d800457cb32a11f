"""Launchers of the ops that build rulebooks."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from cvops.backends import cuda
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_indices, launch, launch_packed, register
from cvops.backends.common.sparse.plans import cached
from cvops.backends.python.sparse.tables import Ints, find_sites, submanifold_geometry
from cvops.registry import operators
from cvops.registry.constants import declare_constant, memo_of

# Searching by bricks takes two more launches, which only a rulebook of this many entries repays.
_FEWEST_ENTRIES_BY_BRICKS = 2**21


def _options(
    batch: int,
    shape: Ints,
    out_shape: Ints,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
) -> dict[str, Any]:
    """Returns the members of `GridOptions` and `KernelOptions` in geometry.h."""
    return {
        "batch": batch,
        "shape": shape,
        "out_shape": out_shape,
        "kernel": kernel,
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "transposed": transposed,
    }


def _new_rulebook(like: Tensor, rows: int, taps: int) -> Tensor:
    return new_output(
        like if like.dtype is torch.int32 else like.new_empty(0, dtype=torch.int32), (rows, taps)
    )


def owners_of(indices: Tensor, batch: int, shape: Ints) -> Tensor:
    """Returns for each row its owner, the lowest row at the same site."""
    owners = indices.new_empty(len(indices), dtype=torch.int32)
    launch("sparse_owners", as_indices(indices), owners, batch=batch, shape=shape)
    return owners


def is_owner(owners: Tensor) -> Tensor:
    return owners == torch.arange(len(owners), dtype=torch.int32, device=owners.device)


def _submanifold_rulebook(
    indices: Tensor, batch: int, shape: Ints, kernel: Ints, dilation: Ints
) -> tuple[Tensor, Tensor]:
    rows, taps = indices.shape[0], math.prod(kernel)
    rulebook = _new_rulebook(indices, rows, taps)
    operands = as_indices(indices), rulebook, rulebook.new_empty(size=(rows,))
    _, stride, padding, _ = submanifold_geometry(kernel, dilation)
    options = _options(batch, shape, shape, kernel, stride, padding, dilation, transposed=True)
    is_large = indices.is_cuda and rows * taps >= _FEWEST_ENTRIES_BY_BRICKS
    if not (is_large and launch_packed("sparse_neighbours_by_bricks", operands, options)[0]):
        launch_packed("sparse_neighbours", operands, options)
    return operands[1:]


def _regular_rulebook(indices: Tensor, *geometry: Any) -> tuple[Tensor, ...]:
    """Returns the output sites, the rulebook, the owners and the rows that are not owners."""
    options = _options(*geometry)
    taps = math.prod(options["kernel"])
    words = options["batch"] * math.prod(options["out_shape"]) // 64 + 1
    if words > max(len(indices) * taps, 2**20):  # The bitmap would outgrow the pairs, so sort.
        return find_sites(indices, *geometry)
    bitmap = indices.new_empty(words + 1, dtype=torch.int64)
    prefix, owners = (indices.new_empty(n, dtype=torch.int32) for n in (words + 2, len(indices)))
    operands = as_indices(indices), bitmap, prefix, owners
    count, duplicates, bad_sites = launch_packed("mark_sparse_sites", operands, options)
    if bad_sites:
        operators()["sparse_site_map"].check_values(indices, *geometry)
    results = _new_rulebook(owners, count, indices.shape[1]), _new_rulebook(owners, count, taps)
    launch_packed("pair_sparse_sites", (*operands, *results), options)
    if not duplicates:
        return *results, owners, owners.new_empty(0)
    return *results, owners, is_owner(owners).byte().argsort(stable=True)[:duplicates].int()


def reverse_rulebook(table: Tensor, sources: Tensor) -> Tensor:
    """Returns the output row that each of the len(sources) input rows feeds at each tap."""
    rows, memo = sources.shape[0], memo_of(table)
    origin = memo["reverse of"]() if memo and "reverse of" in memo else None
    if origin is not None and origin.shape[0] == rows:
        return origin

    def build() -> Tensor:
        reverse = _new_rulebook(table, rows, table.shape[1])
        launch("reverse_sparse_table", table.contiguous(), reverse)
        if memo is not None:
            declare_constant(reverse)["reverse of"] = weakref.ref(table)
        return reverse

    return cached(table, ("reverse", rows), build)


def sort_by_tap_mask(table: Tensor) -> Tensor:
    """Returns an order of the rows that puts those with the same taps together, on CUDA."""

    def build() -> Tensor:
        order = table.new_empty(size=table.shape[:1])
        launch("order_sparse_rows", table.contiguous(), order)
        return order

    return cached(table, "order", build)


register("sparse_neighbour_map", _submanifold_rulebook)
register("sparse_site_map", _regular_rulebook)
register("sparse_reverse", reverse_rulebook)
cuda.backend.register("sparse_order", sort_by_tap_mask)
