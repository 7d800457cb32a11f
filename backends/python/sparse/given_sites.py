"""Searches among given sites in plain PyTorch, by sorting."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.sparse.tables import (
    BAD_SITE,
    NO_PAIR,
    Ints,
    _lowest_rows,
    _owners,
    _reached,
    keys_of,
)


def _rulebook_between(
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
) -> tuple[Tensor, ...]:
    keys = keys_of(indices, batch_size, spatial_shape)
    out_keys = keys_of(out_indices, batch_size, out_shape)
    out_owners = _owners(out_keys)
    is_owner = out_owners == torch.arange(len(out_keys), device=keys.device)
    geometry, searching = (kernel_size, stride, padding, dilation), out_keys.where(is_owner, -1)
    reached = _reached(out_indices, searching, spatial_shape, geometry, not transposed)
    table = _lowest_rows(keys, reached) if len(keys) else torch.full_like(reached, NO_PAIR)
    table[:, 0] = torch.where((out_keys < 0) | (keys < 0).any(), BAD_SITE, table[:, 0])
    return table.int().contiguous(), _owners(keys).int(), out_owners.int()


def _look_up(sites: Tensor, queries: Tensor, offsets: Tensor) -> Tensor:
    """Takes one column at a time, since a whole row does not fit in one integer.

    After each column, a site and a query are known by the lowest row that agrees with them so far.
    """
    found = queries.new_zeros(len(queries), len(offsets), dtype=torch.int64)
    if not len(sites):
        return (found + NO_PAIR).int()
    lowest = sites.new_zeros(len(sites), dtype=torch.int64)
    for column in range(sites.shape[1]):
        keys = lowest * 2**32 + sites[:, column].long() + 2**31
        values = queries[:, column, None].long() + offsets[:, column].long() + 2**31
        can_match = (found >= 0) & (values >= 0) & (values < 2**32)
        found = _lowest_rows(keys, torch.where(can_match, found * 2**32 + values, -1))
        lowest = _lowest_rows(keys, keys)
    return found.int().contiguous()


def _distinct(sites: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
    sizes, rows = steps.long().clamp(min=1), torch.arange(len(sites), device=sites.device)
    rounded = (sites.long() // sizes * sizes).int()
    lowest = _look_up(rounded, rounded, torch.zeros_like(steps)[None])[:, 0].long()
    is_first = lowest == rows
    count, numbers = is_first.sum(0, keepdim=True), is_first.cumsum(0) - 1
    first_rows = torch.where(rows < count, (~is_first).int().sort(stable=True, dim=0)[1], 0)
    return rounded[first_rows].contiguous(), first_rows.int(), numbers[lowest].int(), count.int()


backend.register("sparse_map_between", _rulebook_between)
backend.register("sparse_lookup", _look_up)
backend.register("sparse_distinct", _distinct)
