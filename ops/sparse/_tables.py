"""The operators that build rulebooks.

A rulebook, called `table` in the schemas, is (output rows, K) int32 for a kernel of K taps. An
entry is the input row that the tap brings to the output row, or -1 if there is none.

Several rows may share a site. The lowest of them is the site's owner, and represents it in a
rulebook. A row whose site is out of range is its own owner.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.ops.points._clouds import check_numbering
from cvops.registry import Operator
from cvops.registry.checks import check_axes, check_range, check_tensor
from cvops.registry.tensors import unknown_size

Ints = Sequence[int]

_MAX_SIDE, _MAX_TAPS, _MAX_STEP = 2**30, 2**16, 2**14


def check_sites(indices: Tensor, batch_size: int, spatial_shape: Ints) -> int:
    """Checks the indices' shape and dtype and the grid's size, and returns the number of axes."""
    axes = len(spatial_shape)
    check_range("the length of spatial_shape", axes, 1, 4)
    shape = check_tensor(
        "indices", indices, (torch.int32, torch.int64), "N, 1 + axes", None, 1 + axes
    )
    check_numbering("indices", shape[0])
    check_range("batch_size", batch_size, 0, _MAX_SIDE)
    _check_grid("spatial_shape", batch_size, spatial_shape, axes)
    return axes


def _check_grid(name: str, batch_size: int, shape: Ints, axes: int) -> None:
    check_axes(name, shape, axes, 1, _MAX_SIDE)
    if batch_size * math.prod(shape) >= 2**62:
        raise ValueError(
            f"{name} is {tuple(shape)} and batch_size {batch_size}; expected fewer than 2^62 cells"
        )


def check_coordinates(indices: Tensor, batch_size: int, spatial_shape: Ints, *_: Any) -> None:
    limits = batch_size, *spatial_shape
    is_outside = (indices < 0) | (indices >= torch.tensor(limits, device=indices.device))
    if is_outside.any():
        row = int(is_outside.any(1).nonzero()[0])
        raise ValueError(
            f"indices has {indices[row].tolist()} in row {row}; expected at least 0 and less than "
            f"batch_size and spatial_shape, {list(limits)}"
        )


def _check_kernel(kernel_size: Ints, dilation: Ints, axes: int) -> None:
    check_axes("kernel_size", kernel_size, axes, 1, _MAX_TAPS)
    check_range("the product of kernel_size", math.prod(kernel_size), 1, _MAX_TAPS)
    check_axes("dilation", dilation, axes, 1, _MAX_STEP)


def _check_neighbours(
    indices: Tensor, batch_size: int, spatial_shape: Ints, kernel_size: Ints, dilation: Ints
) -> None:
    _check_kernel(kernel_size, dilation, check_sites(indices, batch_size, spatial_shape))
    if (batch_size + 1) * math.prod(
        x + k // 2 * d for x, k, d in zip(spatial_shape, kernel_size, dilation)
    ) > 2**63:
        raise ValueError(
            f"kernel_size={tuple(kernel_size)} and dilation={tuple(dilation)} widen "
            f"spatial_shape={tuple(spatial_shape)} to more than 2^63 cells"
        )


def _check_new_sites(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    out_shape: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
) -> None:
    axes = check_sites(indices, batch_size, spatial_shape)
    _check_kernel(kernel_size, dilation, axes)
    check_axes("stride", stride, axes, 1, _MAX_STEP)
    check_axes("padding", padding, axes, 0, _MAX_STEP)
    _check_grid("out_shape", batch_size, out_shape, axes)


def check_table(table: Tensor, taps: Any = None) -> torch.Size:
    shape = check_tensor("table", table, (torch.int32,), "M, K", None, taps)
    check_numbering("table", shape[0])
    check_range("K, the taps of table,", shape[1], 1, _MAX_TAPS)
    return shape


def _check_reverse(table: Tensor, sources: Tensor) -> None:
    check_table(table)
    check_tensor("sources", sources, (torch.int32, torch.int64), "N, 1 + axes", None, None)


def _neighbour_map(
    indices: Tensor, batch_size: int, spatial_shape: Ints, kernel_size: Ints, dilation: Ints
) -> tuple[Tensor, ...]:
    shapes = (indices.shape[0], math.prod(kernel_size)), (indices.shape[0],)
    return tuple(indices.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _site_map(*, indices: Tensor, kernel_size: Ints) -> tuple[Tensor, ...]:
    (rows, columns), outputs, repeats = indices.shape, unknown_size(), unknown_size()
    shapes = (outputs, columns), (outputs, math.prod(kernel_size)), (rows,), (repeats,)
    return tuple(indices.new_empty(shape, dtype=torch.int32) for shape in shapes)


SITES = "Tensor indices, SymInt batch_size, SymInt[] spatial_shape"
SUBMANIFOLD_SEARCH = f"{SITES}, int[] kernel_size, int[] dilation"
STRIDED_SEARCH = (
    f"{SITES}, SymInt[] out_shape, int[] kernel_size, int[] stride, int[] padding, "
    "int[] dilation, bool transposed"
)

# Returns a submanifold layer's rulebook, and each row's owner. A row's entry is the row itself at
# the centre tap, and the owners of the neighbouring sites at the others. A row whose site is out of
# range has -2 at the centre tap, and no neighbours.
sparse_neighbour_map = Operator(
    "sparse_neighbour_map",
    SUBMANIFOLD_SEARCH,
    differentiable=(),
    check=_check_neighbours,
    check_values=check_coordinates,
    output=_neighbour_map,
    returns="(Tensor table, Tensor owners)",
)
# Returns a regular or transposed layer's sorted output sites, its rulebook, each input row's owner,
# and the rows that are not owners. The length of the last tells the host whether any site is
# shared. It has to synchronise to count the outputs, so it raises for a site out of range on every
# device.
sparse_site_map = Operator(
    "sparse_site_map",
    STRIDED_SEARCH,
    differentiable=(),
    check=_check_new_sites,
    check_values=check_coordinates,
    output=_site_map,
    returns="(Tensor out_indices, Tensor table, Tensor owners, Tensor repeats)",
    sized_by_values=True,
)
# Reverses a rulebook, so that it has a row for each input and names output rows. No tap may read a
# row twice.
sparse_reverse = Operator(
    "sparse_reverse",
    "Tensor table, Tensor sources",
    differentiable=(),
    check=_check_reverse,
    output=lambda table, sources: table.new_empty(sources.shape[0], table.shape[1]),
)
# Returns an order of the rulebook's rows in which rows with the same taps are adjacent. It lets the
# GPU skip work, and changes no result.
sparse_order = Operator(
    "sparse_order",
    "Tensor table",
    differentiable=(),
    check=check_table,
    output=lambda table: table.new_empty(table.shape[0]),
)
