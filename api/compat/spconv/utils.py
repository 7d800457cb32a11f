"""`spconv.pytorch.utils`: sorting points into voxels, and bringing results back to the points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.ops.points._rows import gather_rows
from cvops.ops.voxels.scatter_points import distinct_cells
from cvops.ops.voxels.voxelize import fill_voxels, voxel_cells
from cvops.registry.checks import FLOAT_DTYPES, check_tensor

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]

_AXES = 3  # of the grid that cvops' ops take


def _as_three_axes(
    columns: Tensor, size: Sequence[float], low: Sequence[float], high: Sequence[float]
) -> tuple[Tensor, list[float], list[float]]:
    """Returns the arguments of `voxel_cells`, with one cell along each axis that is missing."""
    missing = _AXES - len(size)
    zeros, ones = [0.0] * missing, [1.0] * missing
    points = F.pad(columns[:, : len(size)], (0, missing)) if missing else columns
    return points, [*size, *ones], [*low, *zeros, *high, *ones]


class PointToVoxel:
    """Groups the points of one cloud into the voxels of a grid of one to four dimensions.

    Points are taken in order on every device. The first point in a cell creates that voxel, and
    points that are outside the grid or over either limit are dropped.

    Args:
        vsize_xyz: a cell's size along each of the n axes, x first.
        coors_range_xyz: the grid's n lower bounds, and then its n upper ones.
        num_point_features: the points' columns, of which the first n are their coordinates.
        max_num_voxels: the most voxels to create.
        max_num_points_per_voxel: the most points that a voxel keeps.
        device: the kind of device that the points must be on.

    Attributes:
        grid_size: the number of cells along each axis, x last.

    State dict:
        It is not a module, and has none. It holds no tensors, and can be pickled.

    Example:
        >>> voxelize = PointToVoxel([1, 1, 1], [0, 0, 0, 4, 4, 4], 3, 100, 2)
        >>> points = torch.tensor([[2.5, 0, 1], [9, 0, 0], [0, 3, 0], [2, 0, 1]])
        >>> voxels, cells, counts, voxel_of_point = voxelize.generate_voxel_with_id(points)
        >>> voxels.shape, cells.tolist(), counts.tolist(), voxel_of_point.tolist()
        (torch.Size([2, 2, 3]), [[1, 0, 2], [0, 3, 0]], [2, 1], [0, -1, 1, 0])
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        # spconv rounds the grid to float32, also for float64 points.
        size, bounds = (
            np.array([float(x) for x in each], np.float32) for each in (vsize_xyz, coors_range_xyz)
        )
        self.ndim = axes = len(size)
        if not 1 <= axes <= 4 or len(bounds) != 2 * axes or num_point_features < axes:
            raise ValueError(
                f"PointToVoxel: got {axes} sizes, {len(bounds)} bounds and "
                f"num_point_features={num_point_features}; expected n sizes for n from 1 to 4, "
                "2n bounds and at least n features"
            )
        low, high = bounds[:axes], bounds[axes:]
        if not (np.isfinite(bounds).all() and (size > 0).all() and (high > low).all()):
            raise ValueError(
                f"PointToVoxel: vsize_xyz is {size.tolist()} and coors_range_xyz "
                f"{bounds.tolist()}; expected positive sizes, and each upper bound above its lower"
            )
        if min(max_num_voxels, max_num_points_per_voxel) < 1:
            raise ValueError(
                f"PointToVoxel: max_num_voxels is {max_num_voxels} and max_num_points_per_voxel "
                f"{max_num_points_per_voxel}; expected at least 1"
            )
        self.device, self.num_point_features = torch.device(device), num_point_features
        self.max_num_voxels = int(max_num_voxels)
        self.max_num_points_per_voxel = int(max_num_points_per_voxel)
        # As in spconv, these have x last.
        self.vsize = size[::-1].tolist()
        self.coors_range = [*low[::-1].tolist(), *high[::-1].tolist()]
        self.grid_size = [math.floor(x + 0.5) for x in ((high - low) / size)[::-1].tolist()]
        self.grid_stride = [math.prod(self.grid_size[i + 1 :]) for i in range(axes)]

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the first three results of `generate_voxel_with_id`."""
        slots, cells, counts = self._fill(pc)
        return self._voxels(pc, slots, counts, empty_mean), cells, counts

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Voxelizes a cloud, and says which voxel each point lies in.

        Args:
            pc: the points, (N, num_point_features).
            clear_voxels: accepted and ignored, since nothing is left of an earlier call.
            empty_mean: whether a voxel's unused slots hold the mean of its points, and not zeros.

        Returns:
            The voxels' float32 points (V, max_num_points_per_voxel, num_point_features), their
            int32 cells (V, n) with x last, their int32 numbers of points (V,), and each point's
            int64 voxel (N,). That is -1 if its cell has no voxel. A point that found its voxel
            full still has that voxel's number.
        """
        slots, cells, counts = self._fill(pc)
        _, cell_of_point, points_in_cell = distinct_cells(self._cells(pc))
        # The last entry stays -1, for the points outside the grid.
        voxel_of_cell = slots.new_full((len(points_in_cell) + 1,), -1, dtype=torch.int64)
        voxel_of_cell[cell_of_point[slots[:, 0]]] = torch.arange(len(slots), device=pc.device)
        voxels = self._voxels(pc, slots, counts, empty_mean)
        return voxels, cells, counts, voxel_of_cell[cell_of_point]

    def _grid(self, pc: Tensor, first_axis: int) -> tuple[Any, ...]:
        """Returns the arguments of `voxel_cells` for up to three axes, from `first_axis` on."""
        numbers = self.vsize, self.coors_range[: self.ndim], self.coors_range[self.ndim :]
        axes = slice(first_axis, first_axis + _AXES)
        return _as_three_axes(pc.detach()[:, first_axis:], *(x[::-1][axes] for x in numbers))

    def _cells(self, pc: Tensor) -> Tensor:
        """Returns each point's cell with x last. A point outside the grid has a -1 in it."""
        cells = voxel_cells(*self._grid(pc, 0))
        if self.ndim <= _AXES:
            return cells[:, -self.ndim :]
        return torch.cat([voxel_cells(*self._grid(pc, _AXES))[:, -1:], cells], 1)

    def _fill(self, pc: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the point in each slot of each voxel, and the voxels' cells and counts."""
        columns = "N, num_point_features"
        check_tensor("PointToVoxel: pc", pc, FLOAT_DTYPES, columns, None, self.num_point_features)
        if pc.device.type != self.device.type:
            raise ValueError(f"PointToVoxel: pc is on {pc.device}; expected {self.device.type}")
        limits = self.max_num_points_per_voxel, self.max_num_voxels
        if self.ndim <= _AXES:
            slots, cells, counts = fill_voxels(*self._grid(pc, 0), *limits)
            return slots, cells[:, -self.ndim :].contiguous(), counts
        # The occupied cells are numbered, and those numbers become cells of a plane. Its sides are
        # short enough for float32.
        cells, side = self._cells(pc), 2**16
        numbers = distinct_cells(cells)[1]
        places = torch.stack([numbers % side, numbers // side], 1).float()
        slots, _, counts = fill_voxels(*_as_three_axes(places, [1, 1], [0, 0], [side] * 2), *limits)
        return slots, cells[slots[:, 0]], counts

    def _voxels(self, pc: Tensor, slots: Tensor, counts: Tensor, empty_mean: bool) -> Tensor:
        voxels = gather_rows(pc.detach().float(), slots.flatten()).view(*slots.shape, pc.shape[1])
        if not empty_mean:
            return voxels
        means = voxels.sum(1, keepdim=True) / counts[:, None, None]
        return torch.where(slots[:, :, None] < 0, means, voxels)


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Gives each point the features of its voxel.

    Args:
        seg_res_features: (V, ...) of any dtype, one row for each voxel.
        pc_voxel_id: (N,), each point's voxel or -1, from `PointToVoxel.generate_voxel_with_id`.
        invalid_value: what a point with no voxel gets.

    Returns:
        (N, ...), with gradients to the features.

    Example:
        >>> gather_features_by_pc_voxel_id(torch.tensor([7, 8]), torch.tensor([1, -1, 0]), 255)
        tensor([  8, 255,   7])
    """
    # The index -1 reads this added last row.
    invalid = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, invalid])[pc_voxel_id.to(seg_res_features.device)]
