"""torch_scatter's reductions by an index in any order."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.compat._adapters.points.torch_scatter.indices import broadcast, by_index, size_of
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]

_NUMBERS = frozenset((*FLOAT_DTYPES, *INTEGER_DTYPES))


def _filled(src: Tensor, dim: int, size: int, value: int) -> Tensor:
    shape = list(src.shape)
    shape[dim] = size
    return src.new_full(shape, value)


def group_sizes(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    """Returns each group's number of rows, or 1 if it has none, in a shape that broadcasts."""
    index, dim = broadcast(index, src, dim), dim % src.dim()
    index = index[tuple(slice(None if x or i == dim else 1) for i, x in enumerate(index.stride()))]
    return by_index(index.new_ones(index.shape), index, dim, size).reduced("sum").clamp_(min=1)


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    if out is None:
        size = size_of(index, dim, out, dim_size)
        if src.dtype in _NUMBERS:
            return by_index(src, index, dim, size).reduced("sum")
        out = _filled(src, dim, size, 0)
    # torch adds in place without touching the other groups, and takes booleans and complex numbers.
    return out.scatter_add_(dim, broadcast(index, src, dim), src)


scatter_add = scatter_sum


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    if out is None:
        out = _filled(src, dim, size_of(index, dim, out, dim_size), 1)
    return out.scatter_reduce_(dim, broadcast(index, src, dim), src, "prod")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    size = size_of(index, dim, out, dim_size)
    if out is None:
        return by_index(src, index, dim, size).reduced("mean")
    rounding = None if out.is_floating_point() else "floor"
    sizes = group_sizes(src, index, dim, size)
    return scatter_sum(src, index, dim, out).div_(sizes, rounding_mode=rounding)


def _extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, reduce: str
) -> tuple[Tensor, Tensor]:
    grouped = by_index(src, index, dim, size_of(index, dim, out, dim_size))
    values, positions = grouped.reduced(reduce), grouped.positions(reduce)
    if out is None:
        return values, positions
    wins = (positions < grouped.length) & (values > out if reduce == "max" else values < out)
    return out.copy_(torch.where(wins, values, out)), torch.where(wins, positions, grouped.length)


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    return _extreme(src, index, dim, out, dim_size, "max")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce not in ("min", "max"):
        raise ValueError(f"scatter: reduce is {reduce!r}; expected sum, add, mul, mean, min or max")
    if out is None:
        return by_index(src, index, dim, size_of(index, dim, out, dim_size)).reduced(reduce)
    return _extreme(src, index, dim, out, dim_size, reduce)[0]
