"""Reductions of groups of rows in plain PyTorch. Rows in no group go to an extra, spare group."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._wide import has_float64, sum_groups
from cvops.registry.tensors import widened


class _Groups:
    """Holds the input with its rows along the first axis, and the group of each element."""

    def __init__(
        self, input: Tensor, index: Any, offsets: Tensor | None, count: int, dim: int
    ) -> None:
        self.count, self.dim, self.dtype = count, dim % input.dim(), input.dtype
        input = input.transpose(0, self.dim)
        self.rows = widened(input) if input.is_floating_point() else input.long()
        length = input.shape[0]
        if offsets is None:
            index = index.long()
            self._errors = ((index < -1) | (index >= count)).long().sum()
        else:
            offsets = offsets.long()
            inside = offsets.clamp(min=0).clamp(max=length)
            self._errors = (inside != offsets).long().sum() + (
                inside[1:] < inside[:-1]
            ).long().sum()
            starts = inside.new_zeros(length + 1).scatter_add(0, inside, torch.ones_like(inside))
            index = starts.cumsum(0)[:-1] - 1
        self.of_row = torch.where((index >= 0) & (index < count), index, count)
        self.of_element = self.column(self.of_row).expand_as(input)

    def column(self, values: Tensor) -> Tensor:
        """Shapes one value a row so that it broadcasts over the channels."""
        return values.reshape(values.shape[0], *[1] * (self.rows.dim() - 1))

    def reduced(self, values: Tensor, kind: str, start: Any) -> Tensor:
        """The result has a last row for the spare group."""
        results = values.new_zeros(self.count + 1, *values.shape[1:]) + start
        if kind == "sum":
            return results.scatter_add(0, self.of_element, values)
        return results.scatter_reduce(0, self.of_element, values, kind)

    def sums(self, values: Tensor, divisors: Tensor | None = None) -> Tensor:
        """The result has no row for the spare group. Only sums of floats take divisors."""
        if values.is_floating_point():
            return sum_groups(values, self.of_element, self.count, divisors)
        return self.reduced(values, "sum", 0)[:-1]

    def sizes(self) -> Tensor:
        ones = torch.ones_like(self.of_row)
        return self.column(ones.new_zeros(self.count + 1).scatter_add(0, self.of_row, ones)[:-1])

    def result(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Restores the axis. A bad index or offset, which only the CPU refuses, makes row 0 NaN."""
        if dtype.is_floating_point:
            is_first = self.column(torch.arange(rows.shape[0], device=rows.device) == 0)
            rows = torch.where(is_first & (self._errors > 0), torch.nan, rows)
        rows = rows.transpose(0, self.dim)
        return rows.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _starting_value(dtype: torch.dtype, reduce: str) -> Any:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if reduce == "max" else limits.max


def _winning_rows(groups: _Groups, reduce: str, skips_nan: bool) -> Tensor:
    """Returns the first row with each extreme, or the number of rows where there is none."""
    values, length = groups.rows.detach(), groups.rows.shape[0]
    start = _starting_value(groups.dtype, reduce)
    if values.is_floating_point() and not skips_nan:
        start = -torch.inf if reduce == "max" else torch.inf
    is_nan = values != values
    extremes = groups.reduced(torch.where(is_nan, start, values), f"a{reduce}", start)
    attains = values == extremes.gather(0, groups.of_element)
    row_ids = groups.column(torch.arange(length, device=values.device))
    if skips_nan:
        ranks = torch.where(attains & (values != start), row_ids, length)
    else:  # A NaN comes before any number.
        ranks = torch.where(is_nan, row_ids - length, torch.where(attains, row_ids, length))
    winners = groups.reduced(ranks, "amin", length)[:-1]
    return torch.where(winners < 0, winners + length, winners)


def _reduce(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> Tensor:
    groups = _Groups(input, index, offsets, num_groups, dim)
    rows = groups.rows
    if reduce in ("min", "max"):
        winners = _winning_rows(groups, reduce, skips_nan)
        results = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]).gather(0, winners)
        if skips_nan and offsets is not None:
            is_unbeaten = (winners == rows.shape[0]) & (groups.sizes() > 0)
            results = torch.where(is_unbeaten, _starting_value(input.dtype, reduce), results)
    elif reduce == "sum":
        results = groups.sums(rows)
    elif input.is_floating_point():
        results = groups.sums(rows, groups.sizes().clamp(min=1))
    else:  # The halves are summed apart, since the whole values' sum may not fit in int64.
        sizes, half = groups.sizes().clamp(min=1), 2**32
        high, low = (groups.sums(part) for part in (rows // half, rows % half))
        results = high // sizes * half + (high % sizes * half + low) // sizes
    return groups.result(results, input.dtype)


def _winners(
    input: Tensor,
    index: Tensor | None,
    offsets: Tensor | None,
    num_groups: int,
    dim: int,
    reduce: str,
    skips_nan: bool,
) -> Tensor:
    groups = _Groups(input, index, offsets, num_groups, dim)
    winners = _winning_rows(groups, reduce, skips_nan)
    return groups.result(torch.where(winners < input.shape[dim], winners, -1), torch.int64)


def _softmax(
    input: Tensor, index: Tensor | None, offsets: Tensor | None, num_groups: int, dim: int
) -> Tensor:
    groups = _Groups(input, index, offsets, num_groups, dim)
    is_member = groups.column(groups.of_row < num_groups)
    rows = torch.where(is_member, groups.rows, 0)
    maxima = groups.reduced(rows.detach(), "amax", -torch.inf)
    powers = (rows - maxima.gather(0, groups.of_element)).exp()
    # The gradient of the division is also a sum over each group.
    powers = powers.double() if has_float64(powers.device) else powers
    totals = groups.sums(powers)
    totals = torch.cat([totals, totals.new_ones(1, *totals.shape[1:])]).gather(0, groups.of_element)
    return groups.result(torch.where(is_member, powers / totals, 0), input.dtype)


backend.register("reduce_groups", _reduce)
backend.register("reduce_integer_groups", _reduce)
backend.register("group_winners", _winners)
backend.register("group_softmax", _softmax)
