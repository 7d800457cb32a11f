"""The operators that search among given sites. None of them synchronises an accelerator.

_tables.py says what rulebooks and owners are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.ops.points._clouds import check_numbering
from cvops.ops.sparse._tables import (
    _MAX_TAPS,
    SITES,
    Ints,
    _check_new_sites,
    check_coordinates,
)
from cvops.registry import Operator
from cvops.registry.checks import check_range, check_tensor

_MAX_COLUMNS = 64


def _check_between(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Ints,
    out_indices: Tensor,
    out_shape: Ints,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
) -> None:
    geometry = kernel_size, stride, padding, dilation, transposed
    _check_new_sites(indices, batch_size, spatial_shape, out_shape, *geometry)
    dtypes, columns = (torch.int32, torch.int64), 1 + len(spatial_shape)
    rows, _ = check_tensor("out_indices", out_indices, dtypes, "M, 1 + axes", None, columns)
    check_numbering("out_indices", rows)


def _check_both_sides(
    *, indices: Tensor, batch_size: int, spatial_shape: Ints, out_indices: Tensor, out_shape: Ints
) -> None:
    check_coordinates(indices, batch_size, spatial_shape)
    try:
        check_coordinates(out_indices, batch_size, out_shape)
    except ValueError as error:
        raise ValueError(f"among the output sites, {error}") from None


def _map_between(*, indices: Tensor, out_indices: Tensor, kernel_size: Ints) -> tuple[Tensor, ...]:
    rows = out_indices.shape[0]
    shapes = (rows, math.prod(kernel_size)), (indices.shape[0],), (rows,)
    return tuple(indices.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _check_unbounded(name: str, sites: Tensor, axes: str, columns: int | None = None) -> torch.Size:
    shape = check_tensor(name, sites, (torch.int32,), axes, None, columns)
    check_numbering(name, shape[0])
    check_range(f"C, the columns of {name},", shape[1], 1, _MAX_COLUMNS)
    return shape


def _check_lookup(sites: Tensor, queries: Tensor, offsets: Tensor) -> None:
    _, columns = _check_unbounded("sites", sites, "N, C")
    _check_unbounded("queries", queries, "M, C", columns)
    taps, _ = check_tensor("offsets", offsets, (torch.int32,), "K, C", None, columns)
    check_range("K, the rows of offsets,", taps, 1, _MAX_TAPS)


def _check_distinct(sites: Tensor, steps: Tensor) -> None:
    check_tensor("steps", steps, (torch.int32,), "C", _check_unbounded("sites", sites, "N, C")[1])


def _distinct(sites: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
    rows = sites.shape[0]
    return tuple(sites.new_empty(shape) for shape in (sites.shape, (rows,), (rows,), (1,)))


# Returns the rulebook of a regular or transposed layer whose output sites are given, and the owners
# of the inputs and of the outputs. It names only owners, and only the outputs that are owners have
# pairs. An output out of range has -2 at tap 0. If an input is out of range, every output has.
sparse_map_between = Operator(
    "sparse_map_between",
    f"{SITES}, Tensor out_indices, SymInt[] out_shape, int[] kernel_size, int[] stride, "
    "int[] padding, int[] dilation, bool transposed",
    differentiable=(),
    check=_check_between,
    check_values=_check_both_sides,
    output=_map_between,
    returns="(Tensor table, Tensor owners, Tensor out_owners)",
)

# The next two take sites that lie in no grid. A site is then any row of int32 values.

# Returns (M, K): the lowest row of `sites` that equals each query plus each offset, or -1. That is
# a rulebook if the queries are distinct.
sparse_lookup = Operator(
    "sparse_lookup",
    "Tensor sites, Tensor queries, Tensor offsets",
    differentiable=(),
    check=_check_lookup,
    output=lambda sites, queries, offsets: sites.new_empty(queries.shape[0], offsets.shape[0]),
)
# Rounds each column down to a multiple of its step, where that is above 1, and numbers the distinct
# results in the order of their first rows. It returns these cells, the first row of each, each
# row's cell, and the number of cells. The first two are padded to N rows with copies of row 0, so
# the cells can be rounded again, and several levels can be counted in one synchronisation.
sparse_distinct = Operator(
    "sparse_distinct",
    "Tensor sites, Tensor steps",
    differentiable=(),
    check=_check_distinct,
    output=_distinct,
    returns="(Tensor cells, Tensor first_rows, Tensor cell_of_row, Tensor count)",
)
