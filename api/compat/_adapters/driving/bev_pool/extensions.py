"""`bev_pool_ext` and `bev_pool_v2_ext`.

Their `lengths` and `starts` cut the sorted points into runs of one cell. That only repeats what the
indices say, so cvops does not read them.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters._shared.gradients import gradients
from cvops.ops.points._rows import gather_rows


def _flat_cells(cells: Tensor, *grid: int) -> Tensor:
    """Numbers cells (h, w, d, b) in a grid (B, D, H, W), with -1 for those outside it."""
    row, column, layer, image = cells.long().unbind(1)
    flat, is_inside = torch.zeros_like(row), torch.ones_like(row, dtype=torch.bool)
    for coordinate, side in zip((image, layer, row, column), grid, strict=True):
        flat = flat * side + coordinate
        is_inside &= (coordinate >= 0) & (coordinate < side)
    return torch.where(is_inside, flat, -1)


def _integers(sides: tuple[int | Tensor, ...]) -> list[int]:
    """BEVFusion passes the grid's sides as tensors."""
    return [int(side) for side in sides]


def _pool_rows(
    rows: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *sides: int | Tensor
) -> Tensor:
    """The caller has already multiplied by the depth, so every point gets the same score of 1."""
    grid, points = _integers(sides), torch.arange(len(rows), device=rows.device)
    indices = points, torch.zeros_like(points), _flat_cells(cells, *grid)
    pooled = cvops.bev_pool(rows.detach(), rows.new_ones(1), *indices, math.prod(grid))
    # Autograd forbids edits in place to a view that a Function returns, so this is detached.
    return pooled.view(*grid, rows.shape[1]).detach()


def _pool_rows_backward(
    grad: Tensor, cells: Tensor, lengths: Tensor, starts: Tensor, *sides: int | Tensor
) -> Tensor:
    return gather_rows(grad.flatten(0, 3), _flat_cells(cells, *_integers(sides)))


def _pool_fused(
    depth: Tensor,
    features: Tensor,
    out: Tensor,
    depth_indices: Tensor,
    feature_indices: Tensor,
    cell_indices: Tensor,
    lengths: Tensor,
    starts: Tensor,
) -> None:
    indices, cells = (feature_indices, depth_indices, cell_indices), math.prod(out.shape[:-1])
    out.copy_(cvops.bev_pool(features.detach(), depth.detach(), *indices, cells).view(out.shape))


def _pool_fused_backward(
    grad: Tensor,
    depth_grad: Tensor,
    features_grad: Tensor,
    depth: Tensor,
    features: Tensor,
    depth_indices: Tensor,
    feature_indices: Tensor,
    cell_indices: Tensor,
    lengths: Tensor,
    starts: Tensor,
) -> None:
    grad, indices = grad.flatten(0, -2), (feature_indices, depth_indices, cell_indices)
    found = gradients("bev_pool", grad, features, depth, *indices, len(grad))
    for out, gradient in zip((features_grad, depth_grad), found, strict=True):
        out.copy_(gradient)


FIRST_VERSION = {"bev_pool_forward": _pool_rows, "bev_pool_backward": _pool_rows_backward}
SECOND_VERSION = {"bev_pool_v2_forward": _pool_fused, "bev_pool_v2_backward": _pool_fused_backward}
