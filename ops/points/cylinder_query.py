"""The points in a gripper's cylinder (Fang et al., "GraspNet-1Billion", 2020)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.points._clouds import MAX_COUNT, check_cloud, check_radius
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor

__all__ = ["cylinder_query"]


def _check(
    points: Tensor,
    centres: Tensor,
    rotations: Tensor,
    radius: float,
    min_height: float,
    max_height: float,
    max_neighbours: int,
) -> None:
    batch, _, _ = check_cloud("points", points, columns=3)
    _, count, _ = check_tensor("centres", centres, FLOAT_DTYPES, "B, M, 3", batch, None, 3)
    check_tensor("rotations", rotations, FLOAT_DTYPES, "B, M, 3, 3", batch, count, 3, 3)
    check_radius(radius)
    if not min_height < max_height:
        raise ValueError(f"min_height is {min_height}; expected less than max_height={max_height}")
    check_range("max_neighbours", max_neighbours, 1, MAX_COUNT)


def _hits(*, centres: Tensor, max_neighbours: int) -> Tensor:
    return centres.new_empty(*centres.shape[:2], max_neighbours, dtype=torch.int32)


_operator = Operator(
    "cylinder_query",
    "Tensor points, Tensor centres, Tensor rotations, float radius, float min_height, "
    "float max_height, SymInt max_neighbours",
    differentiable=(),
    check=_check,
    output=_hits,
)


def cylinder_query(
    points: Tensor,
    centres: Tensor,
    rotations: Tensor,
    radius: float,
    min_height: float,
    max_height: float,
    max_neighbours: int,
) -> Tensor:
    """Finds the first points in index order that lie inside each of several rotated cylinders.

    With `(u, v, w) = (point - centre) @ rotation`, a point counts if `v² + w² < radius²` and
    `min_height < u < max_height`. So a cylinder's axis is the first column of its rotation.

    Args:
        points: (B, N, 3).
        centres: (B, M, 3).
        rotations: (B, M, 3, 3).
        radius: the cylinders' radius.
        min_height: where they begin along their axes, measured from the centres.
        max_height: where they end.
        max_neighbours: how many slots each cylinder has.

    Returns:
        Indices within each cloud, (B, M, max_neighbours) int32. Empty slots come last, and have -1.

    Example:
        >>> points = torch.tensor([[[0.0, 3, 0], [3, 0, 0]]])
        >>> cylinder_query(points, torch.zeros(1, 1, 3), torch.eye(3)[None, None], 1.0, 0.0, 4.0, 2)
        tensor([[[ 1, -1]]], dtype=torch.int32)
    """
    return _operator(points, centres, rotations, radius, min_height, max_height, max_neighbours)
