"""The softmax within groups of rows, given by an index or by offsets."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.segments._groups import count_groups, count_segments, group_softmax


def scatter_softmax(
    input: Tensor, index: Tensor, num_groups: int | None = None, dim: int = 0
) -> Tensor:
    """Takes the softmax over the rows that have the same index, separately for each channel.

    A row in no group gives 0. As in `torch.softmax`, minus infinity gives 0, and a group gives NaN
    if it has a NaN, plus infinity, or nothing but minus infinity.

    Args:
        input: floats of any shape, with N rows along `dim`.
        index: (N,) each row's group, in any order, or -1 for a row that is in no group.
        num_groups: the number of groups, at most 2²⁹. By default it is the greatest index plus one.
            Give it to avoid a synchronisation, and for torch.compile to make one graph.
        dim: the axis along which the groups lie.

    Returns:
        A tensor of the shape and dtype of `input`.

    Example:
        >>> import torch
        >>> scatter_softmax(torch.tensor([2.0, 7.0, 2.0]), torch.tensor([0, 1, 0]))
        tensor([0.5000, 1.0000, 0.5000])
    """
    num_groups = count_groups(index) if num_groups is None else num_groups
    return group_softmax(input, index, None, num_groups, dim)


def segment_softmax(input: Tensor, offsets: Tensor, dim: int = 0) -> Tensor:
    """Takes the softmax within segments of consecutive rows, by the rules of `scatter_softmax`.

    Args:
        input: floats of any shape, with N rows along `dim`.
        offsets: (V + 1,) boundaries from 0 to N that never fall. Segment v is the rows from
            `offsets[v]` up to `offsets[v + 1]`. Rows before the first or after the last give 0.
        dim: the axis along which the segments lie.

    Returns:
        A tensor of the shape and dtype of `input`.

    Example:
        >>> import torch
        >>> segment_softmax(torch.tensor([2.0, 2.0, 7.0]), torch.tensor([0, 2, 3]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    return group_softmax(input, None, offsets, count_segments(offsets), dim)
