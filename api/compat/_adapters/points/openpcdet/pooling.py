"""`roiaware_pool3d_cuda`, `roipoint_pool3d_cuda` and `ingroup_inds_cuda`.

Their functions write into their arguments.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

import cvops
from cvops.ops.boxes3d.roiaware_pool3d import points_of_box_cells
from cvops.ops.boxes3d.roipoint_pool3d import RoIPointPool3dFunction
from cvops.ops.points._rows import gather_rows

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]

# The originals widen each side of a box by a margin. The larger one decides which points go into
# the database of objects that training pastes into its scenes.
_GPU_MARGIN, _CPU_MARGIN = 1e-5, 1e-2
_MAXIMUM = 0


def _from_bottom(boxes: Tensor, margin: float = _GPU_MARGIN) -> Tensor:
    """Moves z from a box's centre to its bottom, and widens its sides."""
    boxes = boxes.detach().clone()
    boxes[..., 2] -= boxes[..., 5] / 2
    boxes[..., 3:5] += 2 * margin
    return boxes


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    first_box = cvops.points_in_boxes_part(points, _from_bottom(boxes))
    out.copy_(torch.where(first_box < 0, out, first_box))


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    out.copy_(cvops.points_in_boxes_all(points[None], _from_bottom(boxes, _CPU_MARGIN)[None])[0].T)


def _ranks(groups: Tensor) -> Tensor:
    """Returns the number of earlier elements in each element's group."""
    ascending, order = groups.sort(stable=True, dim=0)
    places = torch.arange(len(groups), device=groups.device)
    return torch.empty_like(order).scatter_(
        0, order, places - torch.searchsorted(ascending, ascending)
    )


def pool_cells(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    members: Tensor,
    pooled: Tensor,
    mode: int,
) -> None:
    """RoI-aware pooling in boxes of cvops' layout, which also fills what `backward` reads.

    A row of `members` has a cell's number of points, and then those points. `argmax` has the point
    that gave each maximum, or -1.
    """
    *size, slots = members.shape[1:]
    point, cell, counts = points_of_box_cells(points.detach(), rois, size, slots)
    table = members.view(-1, slots)
    table[:, 0] = counts
    table[cell, 1 + _ranks(cell)] = point.to(table.dtype)
    values = gather_rows(features.detach(), point)
    if mode == _MAXIMUM:
        reduced, winners = cvops.scatter_reduce(
            values, cell, "max", len(table), return_indices=True
        )
        argmax.copy_(pad(point, (0, 1), value=-1)[winners].view(argmax.shape))  # -1 stays -1.
    else:
        reduced = cvops.scatter_reduce(values, cell, "mean", len(table))
    pooled.copy_(reduced.view(pooled.shape))


def forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    members: Tensor,
    pooled: Tensor,
    mode: int,
) -> None:
    pool_cells(_from_bottom(rois), points, features, argmax, members, pooled, mode)


def backward(
    members: Tensor, argmax: Tensor, grad: Tensor, features_grad: Tensor, mode: int
) -> None:
    table = members.flatten(0, -2)
    occupied = table[:, 0].nonzero()[:, 0]  # Most cells are empty.
    table, grad = table[occupied], grad.flatten(0, -2)[occupied]
    if mode == _MAXIMUM:
        winners = argmax.flatten(0, -2)[occupied].long()
        features_grad.scatter_add_(0, winners.clamp(min=0), grad.masked_fill(winners < 0, 0))
    else:
        slots = torch.arange(1, table.shape[1], device=table.device)
        cell, slot = (slots <= table[:, :1]).nonzero().unbind(1)
        shares = gather_rows(grad / table[:, :1], cell)
        points = table[cell, slot + 1]
        features_grad.add_(cvops.scatter_reduce(shares, points, "sum", len(features_grad)))


def _pool_points(
    points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, is_empty: Tensor
) -> None:
    inputs = points.detach(), features.detach(), _from_bottom(boxes)
    rows, flags = RoIPointPool3dFunction.apply(*inputs, pooled.shape[2])
    pooled.copy_(rows)
    is_empty.copy_(flags)


def _rank_within_groups(groups: Tensor, out: Tensor) -> None:
    out.copy_(_ranks(groups))


ROI_POINT_POOL = {"forward": _pool_points}
INGROUP_INDICES = {"forward": _rank_within_groups}
