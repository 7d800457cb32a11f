"""Sorting points into the cells of a grid (Zhou and Tuzel, "VoxelNet", 2018)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.points._clouds import MAX_COUNT, check_numbering
from cvops.ops.points._rows import gather_rows
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_range, check_tensor
from cvops.registry.tensors import can_read, reshaped, unknown_size, widened

__all__ = ["Voxelization", "voxelization"]

_GRID = "Tensor points, float[] voxel_size, float[] coors_range"
_MAX_CELLS = 2**30  # along an axis
_FLOAT32 = torch.finfo(torch.float32)

Numbers = Sequence[float] | Tensor


def _check_grid(voxel_size: Sequence[float], coors_range: Sequence[float]) -> None:
    if len(voxel_size) != 3 or not all(_FLOAT32.tiny <= x <= _FLOAT32.max for x in voxel_size):
        raise ValueError(f"voxel_size is {tuple(voxel_size)}; expected 3 positive numbers")
    if len(coors_range) != 6 or not all(abs(x) <= _FLOAT32.max / 2 for x in coors_range):
        raise ValueError(f"coors_range is {tuple(coors_range)}; expected 6 finite numbers")
    for size, low, high in zip(voxel_size, coors_range, coors_range[3:]):
        if not 0 < (high - low) / size <= _MAX_CELLS:
            raise ValueError(
                f"coors_range is {tuple(coors_range)}; expected each upper limit above its lower "
                f"one, by at most 2^30 times voxel_size={tuple(voxel_size)}"
            )


def _check_cells(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> None:
    shape = check_tensor("points", points, FLOAT_DTYPES, "N, C", None, None)
    if shape[1] < 3:
        raise ValueError(f"points has shape {tuple(shape)}; expected at least 3 columns")
    _check_grid(voxel_size, coors_range)


def _check_voxels(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
) -> None:
    _check_cells(points, voxel_size, coors_range)
    check_numbering("points", points.shape[0])
    check_range("max_points", max_points, 0, MAX_COUNT)
    if max_voxels < 0:
        raise ValueError(f"max_voxels is {max_voxels}; expected at least 0")


def _voxels(*, points: Tensor, max_points: int) -> tuple[Tensor, ...]:
    count = unknown_size()
    shapes = (count, max_points), (count, 3), (count,)
    return tuple(points.new_empty(shape, dtype=torch.int32) for shape in shapes)


voxel_cells = Operator(
    "voxel_cells",
    _GRID,
    differentiable=(),
    check=_check_cells,
    output=lambda *, points: points.new_empty(points.shape[0], 3, dtype=torch.int32),
)
# Returns three things for each voxel: the index of the point in each of its slots (or -1), its
# cell, and its number of points.
fill_voxels = Operator(
    "fill_voxels",
    f"{_GRID}, int max_points, int max_voxels",
    differentiable=(),
    check=_check_voxels,
    output=_voxels,
    returns="(Tensor, Tensor, Tensor)",
    sized_by_values=True,
)


def _is_number(size: Any) -> bool:
    if isinstance(size, (int, float, list, tuple)):  # torch.compile cannot ask these for attributes
        return isinstance(size, (int, float))
    return np.ndim(size) == 0


def _grid(voxel_size: float | Numbers, coors_range: Numbers) -> list[tuple[float, ...]]:
    sizes: Any = [voxel_size] * 3 if _is_number(voxel_size) else voxel_size
    return [tuple(float(x) for x in numbers) for numbers in (sizes, coors_range)]


def _is_traced(numbers: Any) -> bool:
    return isinstance(numbers, Tensor) and not can_read(numbers)


def _on_a_unit_grid(points: Tensor, voxel_size: Any, coors_range: Any) -> Tensor:
    """Maps the points to a grid of unit cells, for a graph in which the real grid is a tensor.

    The operators take the grid as plain numbers, which such a graph cannot read. A point outside
    the real grid gets a negative coordinate.
    """
    xyz = widened(points.detach()[:, :3])
    size, limits = (
        torch.as_tensor(x, dtype=xyz.dtype, device=xyz.device) for x in (voxel_size, coors_range)
    )
    cells, counts = ((xyz - limits[:3]) / size).floor(), (limits[3:] - limits[:3]) / size
    return torch.where(cells < counts.floor() + (counts - counts.floor() >= 0.5), cells, -1)


@fx.wrap
def voxelization(
    points: Tensor,
    voxel_size: float | Numbers,
    coors_range: Numbers,
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Groups the points of one cloud into the voxels of a regular grid.

    Points are taken in order. A point joins the voxel of its cell, and the first point in a cell
    creates that voxel. Points that exceed either limit are dropped. If either limit is -1, the op
    only finds each point's cell, which is called dynamic voxelization.

    Args:
        points: (N, C), whose first three columns are x, y and z.
        voxel_size: a cell's size as (x, y, z), or one number for all three.
        coors_range: the grid's bounds (x0, y0, z0, x1, y1, z1). Points that are outside them, or
            not finite, are dropped.
        max_points: the most points that a voxel keeps.
        max_voxels: the most voxels to create.
        deterministic: accepted and ignored, since the results never vary.

    Returns:
        The voxels' points (V, max_points, C), their int32 cells (V, 3) as (z, y, x), and their
        numbers of points (V,). The first is padded with zeros, and has gradients to the points.
        Dynamic voxelization returns only each point's cell (N, 3), with -1 in all three columns for
        a dropped point.

    Example:
        >>> points = torch.tensor([[1.5, 0, 0], [0.5, 0, 0], [1.25, 0, 0]])
        >>> voxels, cells, counts = voxelization(points, 1, (0, 0, 0, 2, 2, 2), 2)
        >>> voxels[..., 0].tolist(), cells.tolist(), counts.tolist()
        ([[1.5, 1.25], [0.5, 0.0]], [[0, 0, 1], [0, 0, 0]], [2, 1])
    """
    positions = points
    if _is_traced(voxel_size) or _is_traced(coors_range):
        positions = _on_a_unit_grid(points, voxel_size, coors_range)
        voxel_size, coors_range = 1, (0, 0, 0, *[_MAX_CELLS] * 3)
    grid = _grid(voxel_size, coors_range)
    if max_points == -1 or max_voxels == -1:
        return voxel_cells(positions, *grid)
    slots, cells, counts = fill_voxels(positions, *grid, max_points, max_voxels)
    voxels = reshaped(gather_rows(points, slots.flatten()), (*slots.shape, points.shape[1]))
    return voxels, cells, counts


def _plain(numbers: Any) -> Any:
    return numbers.tolist() if isinstance(numbers, (Tensor, np.ndarray)) else numbers


class Voxelization(nn.Module):
    """Groups the points of one cloud into voxels, as `voxelization` does.

    Args:
        voxel_size: a cell's size as (x, y, z), or one number for all three.
        point_cloud_range: the grid's bounds (x0, y0, z0, x1, y1, z1).
        max_num_points: the most points that a voxel keeps, or -1 for dynamic voxelization.
        max_voxels: the most voxels to create, or a pair of such limits for training and for
            evaluation. A limit of -1 also means dynamic voxelization.
        deterministic: accepted and ignored, since the results never vary.

    Attributes:
        grid_size: the number of cells along (x, y, z), as an int64 tensor on the CPU.
        pcd_shape: the list `[1, cells along y, cells along x]`.

    Shape:
        - Input: points (N, C), whose first three columns are x, y and z.
        - Output: voxels (V, max_num_points, C), their cells (V, 3) as (z, y, x), and their numbers
          of points (V,). Dynamic voxelization returns only each point's cell (N, 3).

    State dict:
        It has no keys.

    Example:
        >>> layer = Voxelization(1, (0, 0, 0, 4, 2, 1), max_num_points=5)
        >>> voxels, cells, counts = layer(torch.tensor([[3.5, 1, 0], [3.2, 1, 0], [9, 0, 0]]))
        >>> voxels.shape, cells.tolist(), counts.tolist(), layer.grid_size.tolist()
        (torch.Size([1, 5, 3]), [[0, 1, 3]], [2], [4, 2, 1])
    """

    def __init__(
        self,
        voxel_size: float | Numbers,
        point_cloud_range: Numbers,
        max_num_points: int,
        max_voxels: Size = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = _plain(voxel_size), _plain(point_cloud_range)
        self.max_num_points, self.max_voxels = max_num_points, per_axis(max_voxels)
        self.deterministic = deterministic
        grid = _grid(self.voxel_size, self.point_cloud_range)
        _check_grid(*grid)
        size, limits = (torch.tensor(x, dtype=torch.float64, device="cpu") for x in grid)
        self.grid_size = (((limits[3:] - limits[:3]) / size).float().double() + 0.5).long()
        self.pcd_shape = [1, *self.grid_size[:2].flip(0).tolist()]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        limits = self.max_num_points, self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, *limits)

    def extra_repr(self) -> str:
        return describe(self, "voxel_size", "point_cloud_range", "max_num_points", "max_voxels")
