"""Pooling of image features into a bird's-eye grid, as in Lift-Splat-Shoot and BEVPoolv2."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_range, check_tensor
from cvops.registry.tensors import Outline

_MOST_CELLS = 2**28


def _check(
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
) -> None:
    check_tensor("features", features, FLOAT_DTYPES, "..., C", *[None] * max(features.dim(), 2))
    check_tensor("depth", depth, FLOAT_DTYPES, "...", *[None] * max(depth.dim(), 1))
    (points,) = check_tensor("feature_indices", feature_indices, INTEGER_DTYPES, "P", None)
    check_tensor("depth_indices", depth_indices, INTEGER_DTYPES, "P", points)
    check_tensor("cell_indices", cell_indices, INTEGER_DTYPES, "P", points)
    check_range("num_cells", num_cells, 0, _MOST_CELLS)


def _are_below(indices: Tensor, count: int) -> bool:
    return indices.numel() == 0 or all(0 <= int(index) < count for index in indices.aminmax())


def _check_indices(
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
) -> None:
    for name, indices, count in (
        ("feature_indices", feature_indices, math.prod(features.shape[:-1])),
        ("depth_indices", depth_indices, depth.numel()),
    ):
        if _are_below(indices, count):
            continue
        # A dropped point is never read, so padding may have any indices.
        cells = cell_indices.long()
        kept = indices[(cells >= 0) & (cells < num_cells)]
        if not _are_below(kept, count):
            lowest, highest = map(int, kept.aminmax())
            raise ValueError(
                f"{name} has values from {lowest} to {highest}; expected 0 to {count - 1}"
            )


def _saved(
    needs: list[bool], _: Tensor, features: Tensor, depth: Tensor, *rest: Any
) -> tuple[Any, ...]:
    """The gradient of each factor reads only the other factor."""
    return features if needs[1] else Outline(features), depth if needs[0] else Outline(depth), *rest


_operator = Operator(
    "bev_pool",
    "Tensor features, Tensor depth, Tensor feature_indices, Tensor depth_indices, "
    "Tensor cell_indices, SymInt num_cells",
    differentiable=("features", "depth"),
    check=_check,
    check_values=_check_indices,
    output=lambda *, features, num_cells: features.new_empty(num_cells, features.shape[-1]),
    saves=_saved,
    multiply_adds=lambda *, features, cell_indices: cell_indices.shape[0] * features.shape[-1],
)


def bev_pool(
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
) -> Tensor:
    """Sums image features, weighted by depth scores, into the cells of a bird's-eye grid.

    Each of P points is one pixel at one depth. Point p adds `depth[depth_indices[p]]` times row
    `feature_indices[p]` of `features` to cell `cell_indices[p]`. The native kernels never store
    those (P, C) products. The points may come in any order, and any index may repeat.

    Args:
        features: (..., C). The axes before the last are flattened into rows.
        depth: the scores, of any shape, which is flattened. They may be float32 beside 16-bit
            features.
        feature_indices: (P,) integers, each a row of `features`.
        depth_indices: (P,) integers, each an element of `depth`.
        cell_indices: (P,) integers. A point whose cell is outside [0, num_cells) is dropped,
            whatever its other indices.
        num_cells: the number of cells in the grids of the whole batch, at most 2^28.

    Returns:
        (num_cells, C) in the dtype of `features`, with zeros in a cell that has no point.

    Raises:
        ValueError: on the CPU, if a feature or depth index is out of range. On an accelerator,
            that point's cell becomes NaN instead.

    Example:
        >>> import torch
        >>> features, depth = torch.tensor([[4.0, 8.0]]), torch.tensor([0.25, 0.5, 0.25])
        >>> pixels, cells = torch.tensor([0, 0, 0]), torch.tensor([1, 0, -1])
        >>> bev_pool(features, depth, pixels, torch.arange(3), cells, num_cells=2)
        tensor([[2., 4.],
                [1., 2.]])
    """
    return _operator(features, depth, feature_indices, depth_indices, cell_indices, num_cells)
