"""Sparse convolution and pooling in plain PyTorch, as one gather per tap of the rulebook."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._fused import Fused
from cvops.backends.python.points.rows import or_spare, with_spare_row
from cvops.backends.python.sparse.tables import NO_PAIR, keys_of
from cvops.registry.tensors import widened


def _by_tap(features: Tensor, table: Tensor, otherwise: float = 0) -> Iterator[Tensor]:
    """Yields for each tap the input row of every output, or `otherwise` where there is none."""
    rows, count = with_spare_row(widened(features), otherwise), features.shape[0]
    sources = or_spare(table, count)
    return (rows.index_select(0, sources[:, tap]) for tap in range(table.shape[1]))


def _nan_if(is_bad: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_bad, torch.nan, 0.0).to(dtype)


def as_matrices(weight: Tensor, outputs_first: bool) -> Tensor:
    """Returns a layer's weight as one matrix for each tap, (K, I, O)."""
    return weight.flatten(1, -2).permute(1, 2, 0) if outputs_first else weight.flatten(0, -3)


def rounded(weight: Tensor, features: Tensor) -> Tensor:
    """Returns a parameter in the working dtype, with values that the features' dtype can hold."""
    if weight.dtype is features.dtype:
        return widened(weight)
    # The gradient passes around the rounding, as the native kernels do not round it either.
    exact = widened(weight)
    return widened(weight.detach().to(features.dtype)) + torch.where(
        exact.isfinite(), exact - exact.detach(), exact
    )


def scales_and_shifts(
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
) -> tuple[Tensor | None, Tensor | None]:
    """Returns what a bias and then a batch norm multiply each channel by, and then add to it."""
    if mean is None or variance is None:
        return None, bias if bias is None else widened(bias)
    scales = (1 if norm_weight is None else widened(norm_weight)) / (widened(variance) + eps).sqrt()
    shifts = ((0 if bias is None else widened(bias)) - widened(mean)) * scales
    return scales, shifts if norm_bias is None else shifts + widened(norm_bias)


def _sum_taps(features: Tensor, matrices: Tensor, table: Tensor) -> Tensor:
    sums = features.new_zeros(())
    for tap, rows in enumerate(_by_tap(features, table)):
        sums = sums + rows @ matrices[tap]
    return sums


def _pairs_by_tap(table: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields each tap that has pairs, with their input rows and their output rows."""
    by_tap = table.T.contiguous()
    is_pair = (by_tap >= 0) & (by_tap < count)
    places, lengths = is_pair.flatten().nonzero()[:, 0], is_pair.sum(1).tolist()
    sources, targets = by_tap.flatten()[places], places % len(table)
    for tap, (start, end) in enumerate(pairwise([0, *accumulate(lengths)])):
        if start < end:
            yield tap, sources[start:end], targets[start:end]


def _sum_pairs(features: Tensor, matrices: Tensor, table: Tensor) -> Tensor:
    """Multiplies only the rows that exist. A tap adds to an output once, so the order is fixed."""
    sums = features.new_zeros(len(table), matrices.shape[2])
    for tap, sources, targets in _pairs_by_tap(table, len(features)):
        sums.index_add_(0, targets, features.index_select(0, sources).mm(matrices[tap]))
    return sums


def _sum_pairs_backward(
    grad: Tensor, needs: Sequence[bool], features: Tensor, matrices: Tensor, table: Tensor
) -> list[Tensor | None]:
    of_features = grad.new_zeros(features.shape) if needs[0] else None
    of_matrices = grad.new_zeros(matrices.shape) if needs[1] else None
    grad, transposes = grad.contiguous(), matrices.mT
    for tap, sources, targets in _pairs_by_tap(table, len(features)):
        rows = grad.index_select(0, targets)
        if of_features is not None:
            of_features.index_add_(0, sources, rows.mm(transposes[tap]))
        if of_matrices is not None:
            torch.mm(features.index_select(0, sources).T, rows, out=of_matrices[tap])
    return [of_features, of_matrices]


_products = Fused(_sum_taps, _sum_pairs, _sum_pairs_backward, is_linear=True)


def _sums(
    features: Tensor,
    matrices: Tensor,
    table: Tensor,
    indices: Tensor | None,
    expected_indices: Tensor | None,
) -> Tensor:
    matrices, is_bad = rounded(matrices, features), (table < NO_PAIR).any(1, keepdim=True)
    if indices is not None and expected_indices is not None:
        is_bad = is_bad | (indices != expected_indices).any()
    return _products(widened(features), matrices, table) + _nan_if(is_bad, matrices.dtype)


def _convolve(
    *,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
    outputs_first: bool = False,
) -> Tensor:
    sums = _sums(features, as_matrices(weight, outputs_first), table, indices, expected_indices)
    return (
        (sums if bias is None else sums + rounded(bias, features)).to(features.dtype).contiguous()
    )


def _convolve_fused(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
    outputs_first: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float,
) -> Tensor:
    sums = _sums(features, as_matrices(weight, outputs_first), table, indices, expected_indices)
    bias = bias if bias is None else rounded(bias, features)
    scales, shifts = scales_and_shifts(bias, mean, variance, norm_weight, norm_bias, eps)
    sums = sums if scales is None else sums * scales
    for term in shifts, residual:
        sums = sums if term is None else sums + term
    # A ReLU is not a slope of 0 where the sum is minus infinity.
    sums = torch.where(sums < 0, sums * negative_slope if negative_slope else 0, sums)
    return sums.to(features.dtype).contiguous()


def _pool(floor: float, features: Tensor, table: Tensor) -> Tensor:
    taps = list(_by_tap(features, table, -torch.inf))
    maxima = torch.full_like(taps[0], floor)
    for rows in taps:
        maxima = torch.maximum(maxima, rows.detach())
    has_pairs = ((table >= 0) & (table < features.shape[0])).any(1, keepdim=True)
    result = torch.where(has_pairs, maxima, 0)
    for rows in taps:  # each term is zero, but gives every maximal input the whole gradient
        winners = torch.where(((rows == maxima) & rows.isfinite()) | rows.isnan(), rows, 0)
        result = result + (winners - winners.detach())
    result = result + _nan_if((table < NO_PAIR).any(1, keepdim=True), result.dtype)
    return result.to(features.dtype).contiguous()


def _to_dense(
    features: Tensor, indices: Tensor, batch: int, shape: Sequence[int], channels_first: bool
) -> Tensor:
    columns = [indices[:, i].long().clamp(0, size - 1) for i, size in enumerate((batch, *shape))]
    nearest = keys_of(torch.stack(columns, 1), batch, shape)
    is_bad = keys_of(indices, batch, shape)[:, None] < 0
    rows = torch.where(is_bad, torch.nan, widened(features))
    # Row 0 is a dummy that is sliced off. It takes the rows of an empty batch, which has no nearest
    # cell.
    cells = rows.new_zeros(1 + batch * math.prod(shape), rows.shape[1])
    cells = cells.scatter_add(0, (nearest + 1)[:, None].expand_as(rows), rows)[1:]
    grid = cells.view(batch, *shape, rows.shape[1])
    grid = grid.movedim(len(shape) + 1, 1) if channels_first else grid
    return grid.to(features.dtype, copy=True, memory_format=torch.contiguous_format)


backend.register("sparse_conv", _convolve)
backend.register("sparse_conv_on_sites", _convolve)
backend.register("sparse_conv_fused", _convolve_fused)
backend.register("sparse_maximum", partial(_pool, -torch.inf))
backend.register("sparse_max_pool", partial(_pool, 0.0))
backend.register("sparse_to_dense", _to_dense)
