"""The calls of `mmcv._ext` that mmdetection3d makes itself. Most write into their arguments."""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters._shared.gradients import gradients
from cvops.compat._mmcv_quirks import without_negative_cells
from cvops.ops.points._rows import reduce_rows
from cvops.ops.voxels.scatter_points import distinct_cells


def _check_axes(count: int) -> None:
    if count != 3:
        raise ValueError(f"NDim is {count}; expected 3")


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    _check_axes(NDim)
    coors.copy_(torch.as_tensor(cvops.voxelization(points, voxel_size, coors_range, -1, -1)))


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    _check_axes(NDim)
    results = cvops.voxelization(points.detach(), voxel_size, coors_range, max_points, max_voxels)
    for out, result in zip((voxels, coors, num_points_per_voxel), results, strict=True):
        out[: len(result)] = result
    voxel_num.fill_(len(results[0]))


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    cells, voxel_of_point, counts = distinct_cells(without_negative_cells(coors))
    return [reduce_rows(feats, voxel_of_point, counts, reduce_type), cells, voxel_of_point, counts]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    args = feats, coors_idx, reduce_count, reduce_type
    grad_feats.copy_(gradients("reduce_rows", grad_reduced_feats, *args)[0])


def iou3d_nms3d_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    """The caller has sorted the boxes best first, so giving all one score keeps that order."""
    kept = cvops.nms3d(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh)
    keep[: len(kept)] = kept
    num_out.fill_(len(kept))
