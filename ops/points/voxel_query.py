"""Neighbours found through a grid of voxels (Deng et al., "Voxel R-CNN", 2021)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.ops.core._arguments import Size, per_axis
from cvops.ops.points._clouds import MAX_COUNT, check_numbering, check_radius
from cvops.registry import Operator
from cvops.registry.checks import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    check_axes,
    check_range,
    check_tensor,
)

__all__ = ["voxel_query"]

_MAX_RANGE = 2**9  # A query then visits fewer than 2^31 cells.


def _check(
    points: Tensor,
    table: Tensor,
    queries: Tensor,
    cells: Tensor,
    radius: float,
    max_range: Sequence[int],
    max_neighbours: int,
) -> None:
    check_numbering("points", check_tensor("points", points, FLOAT_DTYPES, "N, 3", None, 3)[0])
    check_tensor("table", table, INTEGER_DTYPES, "B, Z, Y, X", None, None, None, None)
    count, _ = check_tensor("queries", queries, FLOAT_DTYPES, "M, 3", None, 3)
    check_tensor("cells", cells, INTEGER_DTYPES, "M, 4", count, 4)
    check_radius(radius)
    check_axes("max_range", max_range, 3, 0, _MAX_RANGE)
    check_range("max_neighbours", max_neighbours, 1, MAX_COUNT)


def _check_values(*, points: Tensor, table: Tensor, cells: Tensor) -> None:
    if table.numel() and (row := int(table.max())) >= len(points):
        raise ValueError(f"table has {row}; expected rows less than N={len(points)}, or -1")
    for scene in map(int, torch.aminmax(cells[:, 0])) if len(cells) else ():
        if not 0 <= scene < len(table):
            raise ValueError(f"cells has scene {scene}; expected 0 to B - 1 = {len(table) - 1}")


def _hits(*, queries: Tensor, max_neighbours: int) -> Tensor:
    return queries.new_empty(queries.shape[0], max_neighbours, dtype=torch.int32)


_operator = Operator(
    "voxel_query",
    "Tensor points, Tensor table, Tensor queries, Tensor cells, float radius, int[] max_range, "
    "SymInt max_neighbours",
    differentiable=(),
    check=_check,
    check_values=_check_values,
    output=_hits,
)


def voxel_query(
    points: Tensor,
    table: Tensor,
    queries: Tensor,
    cells: Tensor,
    radius: float,
    max_range: Size,
    max_neighbours: int,
) -> Tensor:
    """Finds the first points within a radius of each query, among the voxels around its own.

    The voxels are visited in the table's order, with x fastest.

    Args:
        points: (N, 3), one for each occupied voxel of every scene.
        table: (B, Z, Y, X), with each voxel's row in `points`, or -1 if it is empty.
        queries: (M, 3).
        cells: (M, 4), each query's voxel as (scene, z, y, x). It may lie outside the grid.
        radius: a point counts if its distance is at most this.
        max_range: how many voxels to look in each direction, as one number or as (z, y, x). At
            most 512.
        max_neighbours: how many slots each query has.

    Returns:
        The neighbours' rows in `points`, (M, max_neighbours) int32. Empty slots come last, and
        have -1.

    Example:
        >>> points, table = torch.tensor([[2.0, 0, 0], [0, 0, 0]]), torch.tensor([[[[1, -1, 0]]]])
        >>> query, cell = torch.tensor([[1.0, 0, 0]]), torch.tensor([[0, 0, 0, 1]])
        >>> voxel_query(points, table, query, cell, radius=1.0, max_range=1, max_neighbours=3)
        tensor([[ 1,  0, -1]], dtype=torch.int32)
    """
    return _operator(points, table, queries, cells, radius, per_axis(max_range, 3), max_neighbours)
