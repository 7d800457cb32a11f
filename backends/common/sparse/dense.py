"""Launchers that turn a sparse tensor into a dense one, and the backward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    double_backward_of_linear,
    launch,
    register,
)
from cvops.backends.common.sparse._duplicate_sites import (
    kernel_sums_duplicates,
    may_have_duplicates,
    sums_by_site,
)
from cvops.backends.common.sparse.rulebook import owners_of


def _flatten_spatial(
    grid: Tensor, channels: int, shape: Sequence[int], channels_first: bool
) -> Tensor:
    """Returns the grid as (B, C, cells), with whatever strides that gives."""
    if channels_first:
        return grid.reshape(len(grid), channels, math.prod(shape))
    return grid.reshape(len(grid), math.prod(shape), channels).mT


def _to_dense(
    features: Tensor, indices: Tensor, batch: int, shape: Sequence[int], first: bool
) -> Tensor:
    channels, indices = features.shape[1], as_indices(indices)
    grid = new_output(features, (batch, channels, *shape) if first else (batch, *shape, channels))
    cells, owners = _flatten_spatial(grid, channels, shape, first), owners_of(indices, batch, shape)
    rows, is_summed_in_kernel = features.contiguous(), kernel_sums_duplicates(features)
    if not is_summed_in_kernel and may_have_duplicates(owners):
        rows = sums_by_site(rows, owners)
    launch("copy_sparse_cells", rows, indices, owners, cells, batch=batch, shape=shape)
    if rows.is_cuda:
        owners_to_sum = owners if is_summed_in_kernel else None
        launch("finish_sparse_cells", rows, indices, owners_to_sum, cells, batch=batch, shape=shape)
    return grid


def _from_dense(
    grad: Tensor,
    features: Tensor,
    indices: Tensor,
    batch: int,
    shape: Sequence[int],
    first: bool,
    _: Any,
) -> list[Tensor]:
    rows = new_output(features, features.shape)
    cells = _flatten_spatial(grad, features.shape[1], shape, first)
    launch("copy_sparse_cells", rows, as_indices(indices), None, cells, batch=batch, shape=shape)
    return [rows]


register(
    "sparse_to_dense", _to_dense, _from_dense, double_backward=double_backward_of_linear(_to_dense)
)
