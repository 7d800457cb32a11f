"""The launchers of the ops that build tables of pairs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cvops.backends import cuda
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_indices, launch, launch_packed, register
from cvops.backends.python.sparse.tables import Ints, find_sites, submanifold_geometry

_OPTIONS = "batch", "shape", "out_shape", "kernel", "stride", "padding", "dilation", "transposed"


def _new_table(like: Tensor, rows: int, taps: int) -> Tensor:
    return new_output(
        like if like.dtype is torch.int32 else like.new_empty(0, dtype=torch.int32), (rows, taps)
    )


def _neighbours(indices: Tensor, batch: int, shape: Ints, kernel: Ints, dilation: Ints) -> Tensor:
    table = _new_table(indices, len(indices), math.prod(kernel))
    geometry = batch, shape, shape, *submanifold_geometry(kernel, dilation), True
    launch_packed("sparse_neighbours", (as_indices(indices), table), dict(zip(_OPTIONS, geometry)))
    return table


def _sites(indices: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    options = dict(zip(_OPTIONS, geometry))
    taps, words = (
        math.prod(options["kernel"]),
        options["batch"] * math.prod(options["out_shape"]) // 64 + 1,
    )
    if words > max(
        len(indices) * taps, 2**20
    ):  # a bitmap would outgrow the pairs, so they are sorted
        return find_sites(indices, *geometry)
    bitmap = indices.new_empty(words, dtype=torch.int64)
    operands = as_indices(indices), bitmap, indices.new_empty(words, dtype=torch.int32)
    count = launch_packed("mark_sparse_sites", operands, options)
    results = _new_table(indices, count, indices.shape[1]), _new_table(indices, count, taps)
    launch_packed("pair_sparse_sites", (*operands, *results), options)
    return results


def reversed_table(table: Tensor, sources: Tensor) -> Tensor:
    reverse = _new_table(table, len(sources), table.shape[1])
    launch("reverse_sparse_table", table.contiguous(), reverse)
    return reverse


def order_of(table: Tensor) -> Tensor:
    order = table.new_empty(len(table))
    launch("order_sparse_rows", table.contiguous(), order)
    return order


register("sparse_neighbours", _neighbours)
register("sparse_sites", _sites)
register("sparse_reverse", reversed_table)
cuda.backend.register("sparse_order", order_of)
