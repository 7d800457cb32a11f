"""Moving features by the manager's maps.

The original's autograd functions are only `apply` here, since cvops' ops carry their own gradients.
A function that makes new sites takes an output key, and sets it if it is not set.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.compat._adapters.points.minkowski.manager import CoordinateManager, Key
from cvops.compat._adapters.points.minkowski.options import (
    BroadcastMode,
    KernelGenerator,
    PoolingMode,
    require,
)
from cvops.ops.points._rows import gather_rows
from cvops.ops.segments.reduce import scatter_reduce
from cvops.ops.sparse._fields import add_weighted, interpolate, standardize
from cvops.ops.sparse._moving import sparse_maximum
from cvops.ops.sparse._pairs import Filters
from cvops.ops.sparse._sum_pool import sparse_sum_pool

Manager = CoordinateManager
Result = tuple[Tensor, Key]


def _reduction(mode: PoolingMode) -> str:
    return ("sum", "mean", "max")[mode % 3]


def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: KernelGenerator,
    source: Key,
    target: Key | None,
    manager: Manager,
    is_transposed: bool,
    groups: int = 1,
) -> Result:
    manager.check_rows(source, features)
    target = target or manager.outputs_of(source, kernel, is_transposed)
    pairs = manager.pairs(source, target, kernel.region(), is_transposed)
    bias = bias if bias is None else bias.reshape(-1)
    return pairs.convolve(features, Filters(weight, bias, groups)), target


def pool(
    features: Tensor,
    mode: PoolingMode,
    kernel: KernelGenerator,
    source: Key,
    target: Key | None,
    manager: Manager,
) -> Result:
    """If the kernel equals the stride, each input goes to its cell, even if the sides are odd."""
    manager.check_rows(source, features)
    target, reduction = target or manager.stride(source, kernel.kernel_stride), _reduction(mode)
    if kernel.kernel_size == kernel.kernel_stride:
        cells = manager.parents(source, target)
        return scatter_reduce(features, cells, reduction, manager.size(target)), target
    table = manager.pairs(source, target, kernel.region(), False).table
    if reduction == "max":
        return sparse_maximum(features, table), target
    return sparse_sum_pool(features, table, reduction == "mean"), target


def unpool(
    features: Tensor,
    mode: PoolingMode,
    kernel: KernelGenerator,
    source: Key,
    target: Key | None,
    manager: Manager,
) -> Result:
    """The original sums here whatever the mode, although its manual says that it averages."""
    manager.check_rows(source, features)
    target = target or manager.outputs_of(source, kernel, True)
    if kernel.kernel_size == kernel.kernel_stride:
        return gather_rows(features, manager.parents(target, source)), target
    table = manager.pairs(source, target, kernel.region(), True).table
    return sparse_sum_pool(features, table, False), target


def pool_scenes(
    features: Tensor, mode: PoolingMode, source: Key, target: Key | None, manager: Manager
) -> Result:
    manager.check_rows(source, features)
    scenes, origin = manager.scenes_of(source), manager.origin()
    pooled = scatter_reduce(features, scenes, _reduction(mode), manager.size(origin))
    return pooled, target or origin


def spread(by_scene: Tensor, key: Key, manager: Manager) -> Tensor:
    """Gives each site its scene's row."""
    manager.check_rows(manager.origin(), by_scene)
    return gather_rows(by_scene, manager.scenes_of(key))


def broadcast(
    features: Tensor, by_scene: Tensor, mode: BroadcastMode, key: Key, _: Key, manager: Manager
) -> Tensor:
    manager.check_rows(key, features)
    rows = spread(by_scene, key, manager)
    return features * rows if mode == BroadcastMode.ELEMENTWISE_MULTIPLICATION else features + rows


def normalize(features: Tensor, key: Key, manager: Manager, eps: float = 1e-8) -> Tensor:
    manager.check_rows(key, features)
    return standardize(features, manager.scenes_of(key), manager.size(manager.origin()), eps)


def prune(features: Tensor, mask: Tensor, source: Key, manager: Manager) -> Result:
    manager.check_rows(source, features)
    require(
        mask.dtype in (torch.bool, torch.uint8) and mask.shape == features.shape[:1],
        f"mask is {mask.dtype} {tuple(mask.shape)}; expected booleans (N={len(features)},)",
    )
    kept = mask.nonzero()[:, 0].to(features.device)
    key = manager.add(manager.sites(source).index_select(0, kept), source.name[0], "pruned")
    return features.index_select(0, kept), key


def unite(features: Any, keys: list[Key], manager: Manager) -> Result:
    for rows, source in zip(features, keys, strict=True):
        manager.check_rows(source, rows)
    key, places = manager.union(keys)
    return scatter_reduce(torch.cat(features), torch.cat(places), "sum", manager.size(key)), key


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Any,
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    sources, targets = mat.index_select(0, cols.long()), rows.long()[:, None]
    return add_weighted(sources, targets, vals.detach()[:, None], size[0])


# ---- The original's autograd functions, which take their arguments by position


def if_set(key: Key | None) -> Key | None:
    return key if key is not None and key.is_key_set() else None


def _setting(out_key: Key | None, result: Result) -> Tensor:
    if out_key is not None:
        out_key.set_key(result[1].name)
    return result[0]


class MinkowskiConvolutionFunction:
    _is_transposed = False

    @classmethod
    def apply(
        cls, x: Tensor, weight: Tensor, kernel: Any, mode: Any, key: Key, out: Any, manager: Manager
    ) -> Tensor:
        ends = key, if_set(out), manager
        return _setting(out, convolve(x, weight, None, kernel, *ends, cls._is_transposed))


class MinkowskiConvolutionTransposeFunction(MinkowskiConvolutionFunction):
    _is_transposed = True


class MinkowskiLocalPoolingFunction:
    _pool = staticmethod(pool)

    @classmethod
    def apply(
        cls, x: Tensor, mode: Any, kernel: Any, key: Key, out: Any, manager: Manager
    ) -> Tensor:
        return _setting(out, cls._pool(x, mode, kernel, key, if_set(out), manager))


class MinkowskiLocalPoolingTransposeFunction(MinkowskiLocalPoolingFunction):
    _pool = staticmethod(unpool)


class MinkowskiGlobalPoolingFunction:
    @staticmethod
    def apply(x: Tensor, mode: PoolingMode, key: Key, out: Any, manager: Manager) -> Tensor:
        return _setting(out, pool_scenes(x, mode, key, if_set(out), manager))


class MinkowskiDirectMaxPoolingFunction:
    @staticmethod
    def apply(sources: Tensor, targets: Tensor, x: Tensor, count: int, _: bool = False) -> Tensor:
        return scatter_reduce(x.index_select(0, sources), targets, "max", count)


class MinkowskiBroadcastFunction:
    apply = staticmethod(broadcast)


class MinkowskiInstanceNormFunction:
    @staticmethod
    def apply(x: Tensor, key: Key, out: Any, manager: Manager, _: Any = None) -> Tensor:
        return _setting(out, (normalize(x, key, manager), manager.origin()))


class MinkowskiPruningFunction:
    @staticmethod
    def apply(x: Tensor, mask: Tensor, key: Key, out: Any, manager: Manager) -> Tensor:
        return _setting(out, prune(x, mask, key, manager))


class MinkowskiUnionFunction:
    @staticmethod
    def apply(keys: list[Key], out: Key, manager: Manager, *features: Tensor) -> Tensor:
        return _setting(out, unite(features, keys, manager))


class MinkowskiInterpolationFunction:
    @staticmethod
    def apply(x: Tensor, points: Tensor, key: Key, manager: Manager) -> tuple[Tensor, ...]:
        manager.check_rows(key, x)
        values = interpolate(x, *manager.corners(key, points))
        return values, *manager.interpolation_map_weight(key, points)


class MinkowskiSPMMFunction:
    apply = staticmethod(spmm)


class MinkowskiSPMMAverageFunction:
    @staticmethod
    def apply(rows: Tensor, cols: Tensor, size: Any, mat: Tensor, _: int = 1) -> Tensor:
        return scatter_reduce(mat.index_select(0, cols.long()), rows.long(), "mean", size[0])
