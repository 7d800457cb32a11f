"""Layers of SECOND on streets, and of a segmentation network on rooms.

The time of a whole layer includes building its rulebook.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.ops.sparse import _epilogue, _moving, _sum_pool, _tables
from cvops.ops.sparse._pairs import Sites
from cvops.tools.workloads import Workload, edited_neighbours, neighbours, repeat_one
from cvops.tools.workloads.points._scenes import room, street

_CUBE, _ONES, _TWOS = (3, 3, 3), (1, 1, 1), (2, 2, 2)


def _voxelized(scene: Callable[[], Tensor], size: float, limits: tuple[float, ...]) -> Sites:
    layer = cvops.Voxelization([size] * 3, limits, 0, 10**6)
    cells = (torch.nn.functional.pad(layer(scene())[1], (1, 0), value=i) for i in range(4))
    return Sites(torch.cat(list(cells)), 4, layer.grid_size.tolist()[::-1])


def _streets(size: float) -> Sites:
    return _voxelized(partial(street, 120_000), size, (-75.2, -75.2, -3, 75.2, 75.2, 3))


def _rooms(size: float) -> Sites:
    return _voxelized(partial(room, 100_000), size, (-0.2, -0.2, -0.2, 8.2, 7.2, 2.8))


def _in_a_huge_grid(size: float = 0.1) -> Sites:
    return _streets(size)._replace(shape=[2**19] * 3)


def _solid() -> Sites:
    """Returns one scene in which every cell is occupied."""
    indices = torch.cartesian_prod(*map(torch.arange, (1, 50, 60, 70))).int()
    return Sites(indices, 1, [50, 60, 70])


def _stride_2_arguments(sites: Sites) -> tuple[Any, ...]:
    return *sites, [(side + 1) // 2 for side in sites.shape], _CUBE, _TWOS, _ONES, _ONES, False


def _features(sites: Sites, channels: int) -> Tensor:
    return torch.randn(len(sites.indices), channels).requires_grad_()


def _layer(make: Callable[[], Sites], inputs: int, outputs: int) -> tuple[Any, ...]:
    sites, weight = make(), torch.randn(outputs, *_CUBE, inputs) / math.sqrt(5 * inputs)
    return _features(sites, inputs), weight.requires_grad_(), *sites


def _layer_function(package: str, stride: int) -> Callable[..., Tensor]:
    spconv: Any = importlib.import_module(package)

    @cache
    def build(inputs: int, outputs: int) -> Any:
        kind = spconv.SubMConv3d if stride == 1 else spconv.SparseConv3d
        layer = kind(inputs, outputs, 3, stride, 1, bias=False)
        del layer.weight  # Each call supplies the weight.
        return layer

    def call(features: Tensor, weight: Tensor, indices: Tensor, batch: int, shape: Any) -> Tensor:
        layer = build(weight.shape[-1], weight.shape[0])
        layer.weight = weight
        return layer(spconv.SparseConvTensor(features, indices, shape, batch)).features

    return call


def _convolution(make: Callable[[], Sites], inputs: int, outputs: int, stride: int = 1) -> Workload:
    peers = {"spconv": partial(_layer_function, "spconv.pytorch", stride)}
    return Workload(
        _layer_function("cvops.compat.spconv", stride),
        partial(_layer, make, inputs, outputs),
        peers,
    )


def _pooling() -> tuple[Any, ...]:
    sites = _streets(0.2)
    return _features(sites, 32), _tables.sparse_site_map(*_stride_2_arguments(sites))[1]


def _products_on_sites() -> tuple[Any, ...]:
    sites = _rooms(0.16)
    weight = torch.randn(27, 32, 32).requires_grad_()
    table, owners = _tables.sparse_neighbour_map(*sites, _CUBE, _ONES)
    return (
        _features(sites, 32),
        weight,
        None,
        table,
        None,
        True,
        owners,
        sites.indices,
        sites.indices.clone(),
        False,
    )


def _fused_products() -> tuple[Any, ...]:
    features, weight, _, table, order, _, _, *on_sites = _products_on_sites()
    norm = (torch.rand(32) + 0.5 for _ in range(4))
    product = features.detach(), weight.detach(), None, table, order, *on_sites
    return *product, *norm, 1e-5, torch.randn_like(features), 0.0


def _products() -> tuple[Any, ...]:
    features, weight, bias, table, order, symmetric, *_ = _products_on_sites()
    return features, weight, bias, table, order, symmetric


def _dense() -> tuple[Any, ...]:
    sites = _streets(1.6)
    return _features(sites, 128), *sites, True


def _reverse() -> tuple[Any, ...]:
    sites = _streets(0.2)
    return _tables.sparse_site_map(*_stride_2_arguments(sites))[1], sites.indices


WORKLOADS = {
    "sparse_subm_16": _convolution(partial(_streets, 0.1), 16, 16),
    "sparse_subm_64": _convolution(partial(_streets, 0.4), 64, 64),
    "sparse_subm_128": _convolution(partial(_rooms, 0.08), 128, 128),
    "sparse_subm_256": _convolution(partial(_rooms, 0.16), 256, 256),
    "sparse_down_64": _convolution(partial(_streets, 0.2), 32, 64, 2),
    "sparse_products": Workload(_moving.sparse_conv, _products, {}, True),
    "sparse_products_on_sites": Workload(
        _moving.sparse_conv_on_sites, _products_on_sites, {}, True
    ),
    "sparse_products_fused": Workload(_epilogue.sparse_conv_fused, _fused_products, {}, True),
    "sparse_neighbours": Workload(
        _tables.sparse_neighbour_map, lambda: (*_streets(0.1), _CUBE, _ONES), {}, True
    ),
    "sparse_sites": Workload(
        _tables.sparse_site_map, lambda: _stride_2_arguments(_streets(0.2)), {}, True
    ),
    "sparse_reverse": Workload(_tables.sparse_reverse, _reverse, {}, True),
    "sparse_order": Workload(_tables.sparse_order, lambda: _reverse()[:1], {}, True),
    "sparse_max_pool": Workload(_moving.sparse_max_pool, _pooling, {}, True),
    "sparse_maximum": Workload(_moving.sparse_maximum, _pooling, {}, True),
    "sparse_mean_pool": Workload(_sum_pool.sparse_sum_pool, lambda: (*_pooling(), True), {}, True),
    "sparse_to_dense": Workload(_moving.sparse_to_dense, _dense, {}, True),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "sparse_subm_16",
    three_channels=partial(_layer, partial(_streets, 0.1), 3, 3),
    huge_grid=partial(_layer, _in_a_huge_grid, 16, 16),
    solid=partial(_layer, _solid, 16, 16),
)
WORKLOADS |= neighbours(
    WORKLOADS, "sparse_down_64", huge_grid=partial(_layer, partial(_in_a_huge_grid, 0.2), 32, 64)
)
for _name in "sparse_subm_16", "sparse_down_64":
    WORKLOADS |= edited_neighbours(
        WORKLOADS,
        _name,
        "indices",
        padded=lambda x: x[len(x) // 2 :].zero_(),
        duplicated=repeat_one,
    )
