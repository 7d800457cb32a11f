"""The functions that torch_scatter composes from its reductions, with its small constants."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.compat._adapters.points.torch_scatter.indices import broadcast, by_index, size_of
from cvops.compat._adapters.points.torch_scatter.scatter import (
    group_sizes,
    scatter,
    scatter_mean,
    scatter_sum,
)
from cvops.ops.segments._groups import group_softmax

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def _check_floats(function: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{function}: src has dtype {src.dtype}; expected a floating-point one")


def _to_rows(of_groups: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return of_groups.gather(dim, broadcast(index, src, dim))


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    grouped = by_index(src, index, dim, size_of(index, dim, None, dim_size))
    return grouped.by_row(group_softmax(*grouped.args))


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    _check_floats("scatter_log_softmax", src)
    size = size_of(index, dim, None, dim_size)
    shifted = src - _to_rows(scatter(src, index, dim, None, size, "max"), src, index, dim)
    totals = scatter_sum(shifted.exp(), index, dim, None, size)
    return shifted - _to_rows((totals + eps).log(), src, index, dim)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """NaN is passed over. A group without a finite term gives 0, or keeps its value in `out`."""
    _check_floats("scatter_logsumexp", src)
    size = size_of(index, dim, out, dim_size)
    maxima = scatter(src, index, dim, None, size, "max")
    shifted = src - _to_rows(maxima, src, index, dim)
    powers = shifted.masked_fill(shifted.isnan(), -torch.inf).exp()
    totals = scatter_sum(powers, index, dim, None, size)
    is_empty = (totals == 0) & maxima.isfinite()
    if out is None:
        return ((totals + eps).log() + maxima).masked_fill(is_empty, 0).nan_to_num()
    results = (totals + (out - maxima).exp() + eps).log() + maxima
    return out.copy_(torch.where(is_empty | ~results.isfinite(), out, results))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """As in the original, `out` receives the sums of squares, and the result is a new tensor."""
    size = size_of(index, dim, out, dim_size)
    src = src if src.is_floating_point() else src.to(torch.get_default_dtype())
    deviations = src - _to_rows(scatter_mean(src, index, dim, None, size), src, index, dim)
    squares = scatter_sum(deviations.square(), index, dim, out, size)
    sizes = (group_sizes(src, index, dim, size) - int(unbiased)).clamp(min=1)
    dtype = torch.promote_types(src.dtype, torch.float32)
    return (squares / (sizes.to(dtype) + 1e-6)).sqrt().to(squares.dtype)
