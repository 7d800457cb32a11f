"""Searches among the given sites of four rooms."""

from __future__ import annotations

from typing import Any

import torch

from cvops.ops.sparse._given_sites import sparse_distinct, sparse_lookup, sparse_map_between
from cvops.tools.workloads import Workload, edited_neighbours, repeat_one
from cvops.tools.workloads.sparse.sparse import _CUBE, _ONES, _rooms


def _between() -> tuple[Any, ...]:
    sites, targets = _rooms(0.08), _rooms(0.08)
    return *sites, targets.indices, targets.shape, _CUBE, _ONES, _ONES, _ONES, False


def _lookup() -> tuple[Any, ...]:
    sites, sides = _rooms(0.08).indices, [torch.tensor([0]), *[torch.arange(-1, 2)] * 3]
    return sites, sites.clone(), torch.cartesian_prod(*sides).int()


def _distinct() -> tuple[Any, ...]:
    return _rooms(0.08).indices, torch.tensor([1, 2, 2, 2], dtype=torch.int32)


WORKLOADS = {
    "sparse_map_between": Workload(sparse_map_between, _between, {}, True),
    "sparse_lookup": Workload(sparse_lookup, _lookup, {}, True),
    "sparse_distinct": Workload(sparse_distinct, _distinct, {}, True),
}
for _name, _argument in zip(list(WORKLOADS), ("indices", "sites", "sites")):
    WORKLOADS |= edited_neighbours(
        WORKLOADS,
        _name,
        _argument,
        padded=lambda x: x[len(x) // 2 :].zero_(),
        duplicated=repeat_one,
    )
