"""Translates torch_scatter's indices, which broadcast, to the 1-D ones of cvops' reductions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.ops.segments._groups import count_groups, group_winners, reduction_for


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands the index `src` to the shape of `other`. A 1-D index lies along `dim`."""
    leading = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    trailing = other.dim() - leading - src.dim()
    return src.reshape((*[1] * leading, *src.shape, *[1] * trailing)).expand_as(other)


def size_of(index: Tensor, dim: int, out: Tensor | None, dim_size: Any) -> Any:
    """Returns the number of groups. Programs also give `dim_size` as a tensor or a NumPy number."""
    if out is not None:
        return out.shape[dim]
    if dim_size is None:
        return count_groups(index)
    return dim_size if isinstance(dim_size, (int, torch.SymInt)) else int(dim_size)


class Grouped(NamedTuple):
    """A tensor and its groups, with `args` as the leading arguments of cvops' operators.

    If the index also varies along other axes than `dim`, each of their entries is a separate
    problem. The problems' rows are then concatenated, and their groups numbered in sequence.
    """

    args: tuple[Any, ...]
    length: int  # the number of rows of one problem
    size: int  # its number of groups
    problems: tuple[int, ...] = ()  # the sizes of the axes that count the problems
    axes: tuple[int, ...] = ()  # those axes, then `dim`, and then the rest

    def _restored(self, result: Tensor, length: int) -> Tensor:
        if not self.problems:
            return result
        result = result.unflatten(0, (*self.problems, length))
        result = result.movedim(tuple(range(result.dim())), self.axes)
        return result.clone(memory_format=torch.contiguous_format)

    def by_group(self, result: Tensor) -> Tensor:
        """Gives a result with a row for each group the axes of the original tensor."""
        return self._restored(result, self.size)

    def by_row(self, result: Tensor) -> Tensor:
        return self._restored(result, self.length)

    def reduced(self, reduce: str) -> Tensor:
        return self.by_group(reduction_for(self.args[0])(*self.args, reduce, True))

    def positions(self, reduce: str) -> Tensor:
        """Returns the winners' rows. torch_scatter gives the length where cvops gives -1."""
        winners = group_winners(*self.args, reduce, True)
        if not self.problems:
            return winners.remainder_(self.length + 1)
        return self.by_group(torch.where(winners < 0, self.length, winners % self.length))


def by_offsets(src: Tensor, offsets: Tensor, dim: int) -> Grouped:
    size = offsets.shape[0] - 1
    return Grouped((src, None, offsets, size, dim), src.shape[dim], size)


def by_index(src: Tensor, index: Tensor, dim: int, size: int) -> Grouped:
    length = src.shape[dim]
    if index.shape == (length,):
        return Grouped((src, index, None, size, dim), length, size)
    index, dim = broadcast(index, src, dim), dim % src.dim()
    if src.numel() == 0:
        return by_index(src, index.new_full((length,), -1), dim, size)
    others = [axis for axis in range(src.dim()) if axis != dim]
    varying = [axis for axis in others if index.stride(axis) and index.shape[axis] != 1]
    shared = [axis for axis in others if axis not in varying]
    axes = *varying, dim, *shared
    index = index.permute(axes)
    for _ in shared:
        index = index[..., 0]
    if not varying:
        return by_index(src, index, dim, size)
    problems = tuple(index.shape[:-1])
    count = math.prod(problems)
    firsts = torch.arange(count, device=index.device).view(*problems, 1) * size
    # An index that is out of range must not land in another problem's groups.
    shifts = torch.where(index < size, firsts, count * size)
    index = torch.where(index < 0, index, index + shifts).flatten()
    rows = src.permute(axes).flatten(0, len(varying))
    return Grouped((rows, index, None, count * size, 0), length, size, problems, axes)
