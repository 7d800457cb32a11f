"""Sums, means, minima and maxima of groups of rows, given by an index or by offsets."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.ops.segments._groups import count_groups, count_segments, group_winners, reduction_for


def scatter_reduce(
    input: Tensor,
    index: Tensor,
    reduce: str = "sum",
    num_groups: int | None = None,
    dim: int = 0,
    *,
    return_indices: bool = False,
) -> Any:
    """Reduces the rows that have the same index. A row is a slice of `input` along `dim`.

    An empty group gives 0. Among equal rows, the first is the minimum or the maximum and gets the
    whole gradient. A NaN wins over every number. A mean of integers is rounded down, and a sum of
    integers wraps around in their dtype.

    Args:
        input: floats or integers of any shape, with N rows.
        index: (N,) each row's group, in any order, or -1 for a row that is in no group.
        reduce: "sum", "mean", "min" or "max".
        num_groups: the number of groups V, at most 2²⁹. By default it is the greatest index plus
            one. Give it to avoid a synchronisation, and for torch.compile to make one graph.
        dim: the axis to reduce.
        return_indices: whether a minimum or a maximum also returns its position along `dim`.

    Returns:
        A tensor like `input` with V rows. With `return_indices` it is paired with the winners'
        positions, which are int64, have the same shape, and are -1 for an empty group.

    Example:
        >>> import torch
        >>> values, index = torch.tensor([1.0, 5.0, 3.0, 2.0]), torch.tensor([2, 0, 2, 0])
        >>> scatter_reduce(values, index, "mean")
        tensor([3.5000, 0.0000, 2.0000])
        >>> scatter_reduce(values, index, "max", return_indices=True)
        (tensor([5., 0., 3.]), tensor([ 1, -1,  2]))
    """
    num_groups = count_groups(index) if num_groups is None else num_groups
    return _reduced((input, index, None, num_groups, dim, reduce, False), return_indices)


def segment_reduce(
    input: Tensor,
    offsets: Tensor,
    reduce: str = "sum",
    dim: int = 0,
    *,
    return_indices: bool = False,
) -> Any:
    """Reduces segments of consecutive rows, by the rules of `scatter_reduce`.

    Args:
        input: floats or integers of any shape, with N rows along `dim`.
        offsets: (V + 1,) boundaries from 0 to N that never fall. Segment v is the rows from
            `offsets[v]` up to `offsets[v + 1]`. Rows before the first or after the last are unused.
        reduce: "sum", "mean", "min" or "max".
        dim: the axis to reduce.
        return_indices: whether a minimum or a maximum also returns its position along `dim`.

    Returns:
        A tensor like `input` with V rows. With `return_indices` it is paired with the winners'
        positions in `input`, which are int64, have the same shape, and are -1 for an empty segment.

    Example:
        >>> import torch
        >>> segment_reduce(torch.tensor([1, 5, 3, 2]), torch.tensor([0, 3, 3, 4]))
        tensor([9, 0, 2])
    """
    args = input, None, offsets, count_segments(offsets), dim, reduce, False
    return _reduced(args, return_indices)


def _reduced(args: tuple[Any, ...], return_indices: bool) -> Any:
    if not return_indices:
        return reduction_for(args[0])(*args)
    winners = group_winners(*args)  # This comes first, since it refuses a sum or a mean.
    return reduction_for(args[0])(*args), winners
