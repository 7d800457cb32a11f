"""Depthwise and grouped layers, as ConvNeXt's and ResNeXt's blocks have them on sparse scans.

The time of a whole layer includes building its rulebook, unless its name says that it reuses one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.ops.sparse._grouped import sparse_grouped_conv
from cvops.ops.sparse._pairs import Filters, Geometry, Pairs, Sites
from cvops.registry.constants import declare_constant
from cvops.tools.workloads import Workload, edited_neighbours, neighbours, repeat_one
from cvops.tools.workloads.sparse.sparse import _features, _rooms, _solid, _streets

_STREETS = partial(_streets, 0.1)


def _layer(
    make: Callable[[], Sites], kernel: int, groups: int, inputs: int = 1, outputs: int = 1
) -> tuple[Any, ...]:
    """`inputs` and `outputs` are the channels of one group."""
    sites = make()
    weight = torch.randn(kernel, kernel, kernel, inputs, groups * outputs) / math.sqrt(5 * inputs)
    return _features(sites, groups * inputs), weight.requires_grad_(), *sites


def _rulebook(weight: Tensor, sites: Sites) -> Pairs:
    return Pairs.find(sites, Geometry(weight.shape[:3], [], [], [1, 1, 1]), True)


def _submanifold(
    features: Tensor, weight: Tensor, indices: Tensor, batch: int, shape: Any
) -> Tensor:
    pairs, groups = (
        _rulebook(weight, Sites(indices, batch, shape)),
        features.shape[1] // weight.shape[3],
    )
    return pairs.convolve(features, Filters(weight.flatten(0, 2), None, groups))


def _with_rulebook(make: Callable[[], Sites], kernel: int, channels: int) -> tuple[Tensor, ...]:
    features, weight, *sites = _layer(make, kernel, channels)
    table = _rulebook(weight, Sites(*sites)).table
    return features, weight.detach().flatten(0, 2).requires_grad_(), table


def _reusing(features: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """Computes a depthwise layer that is not the first with its `indice_key`."""
    declare_constant(table)
    groups = features.shape[1]
    return sparse_grouped_conv(features, weight, None, table, groups, True, None, None, None)


def _products() -> tuple[Any, ...]:
    features, weight, table = _with_rulebook(partial(_rooms, 0.16), 3, 64)
    return features, weight, None, table, 64, True, None, None, None


WORKLOADS = {
    "sparse_depthwise_3": Workload(_submanifold, partial(_layer, _STREETS, 3, 64), {}),
    "sparse_depthwise_7": Workload(
        _submanifold, partial(_layer, partial(_streets, 0.4), 7, 96), {}
    ),
    "sparse_depthwise_3_reused": Workload(_reusing, partial(_with_rulebook, _STREETS, 3, 64), {}),
    "sparse_depthwise_7_reused": Workload(
        _reusing, partial(_with_rulebook, partial(_streets, 0.4), 7, 96), {}
    ),
    "sparse_grouped_128": Workload(
        _submanifold, partial(_layer, partial(_streets, 0.4), 3, 8, 16, 16), {}
    ),
    "sparse_grouped_products": Workload(sparse_grouped_conv, _products, {}, True),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "sparse_depthwise_3",
    three_channels=partial(_layer, _STREETS, 3, 3),
    odd_channels=partial(_layer, _STREETS, 3, 67),
    multiplier=partial(_layer, _STREETS, 3, 32, 1, 2),
    solid=partial(_layer, _solid, 3, 64),
)
WORKLOADS |= edited_neighbours(
    WORKLOADS,
    "sparse_depthwise_3",
    "indices",
    padded=lambda x: x[len(x) // 2 :].zero_(),
    duplicated=repeat_one,
)
