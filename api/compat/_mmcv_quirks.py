"""The replacements for those mmcv ops that must differ from cvops' function of the same name.

They accept what mmcv accepted, and keep the quirks that its checkpoints can depend on.
"""

from __future__ import annotations

import math
from typing import Any, Literal

from torch import Tensor

import cvops
from cvops.ops.boxes3d.roiaware_pool3d import RoIAwarePool3dFunction as _RoIAwarePool3dFunction
from cvops.ops.core._arguments import Size, joined


def as_triples(cloud: Tensor) -> Tensor:
    """Reads the memory of (B, N, C) as if C were 3, as mmcv's searches do.

    mmdetection3d's DGCNN was trained with that quirk.
    """
    if cloud.dim() != 3 or cloud.shape[2] <= 3:
        return cloud
    shape = *cloud.shape[:2], 3
    return cloud.flatten()[: math.prod(shape)].view(shape)


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    clouds = (x.mT if transposed else x for x in (xyz, xyz if center_xyz is None else center_xyz))
    points, centres = map(as_triples, clouds)
    return cvops.knn(k, points, centres)


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """mmcv's stacked form ignores the inner radius."""
    inner = min_radius if xyz_batch_cnt is None else 0
    clouds = as_triples(xyz), as_triples(center_xyz)
    counts = xyz_batch_cnt, center_xyz_batch_cnt
    return cvops.ball_query(inner, max_radius, sample_num, *clouds, *counts)


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    return cvops.three_nn(as_triples(target), as_triples(source))


def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    return cvops.furthest_point_sample(as_triples(points_xyz), num_points)


def assign_score_withk(
    scores: Tensor,
    point_features: Tensor,
    center_features: Tensor,
    knn_idx: Tensor,
    aggregate: Literal["sum", "avg", "max"] = "sum",
) -> Tensor:
    """mmcv computes the sum, whichever of the three aggregates is asked for."""
    how = "sum" if aggregate in ("avg", "max") else aggregate
    return cvops.assign_score_withk(scores, point_features, center_features, knn_idx, how)


def without_negative_cells(coors: Tensor) -> Tensor:
    """mmcv drops every point with a negative coordinate, so those are marked with -1."""
    return coors.clamp(min=-1) if coors.is_signed() else coors


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: Literal["max", "sum", "mean"] = "max"
) -> tuple[Tensor, Tensor]:
    return cvops.dynamic_scatter(feats, without_negative_cells(coors), reduce_type)


class RoIAwarePool3dFunction:
    """In mmcv a cell keeps one point fewer than `max_pts_per_voxel`."""

    @staticmethod
    def apply(
        rois: Tensor,
        pts: Tensor,
        pts_feature: Tensor,
        out_size: Size,
        max_pts_per_voxel: int,
        mode: int,
    ) -> Tensor:
        options = out_size, max_pts_per_voxel - 1, mode
        return _RoIAwarePool3dFunction.apply(rois, pts, pts_feature, *options)


def contour_expand(
    kernel_mask: Any, internal_kernel_label: Any, min_kernel_area: int, kernel_num: int
) -> list[list[int]]:
    """In mmcv the labels flood the largest mask at once, skipping the masks in between."""
    return cvops.contour_expand(kernel_mask[:2], internal_kernel_label, min_kernel_area, kernel_num)


def first_columns(boxes: Tensor, count: int) -> Tensor:
    """Drops extra columns, which mmcv's CPU kernels ignore. mmrotate's mAP passes scores there."""
    return boxes[:, :count] if boxes.dim() == 2 and boxes.shape[1] > count else boxes


def box_iou_rotated(
    bboxes1: Tensor,
    bboxes2: Tensor,
    mode: Literal["iou", "iof"] = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    boxes = first_columns(bboxes1, 5), first_columns(bboxes2, 5)
    return cvops.box_iou_rotated(*boxes, mode, aligned, clockwise)


def box_iou_quadri(
    bboxes1: Tensor, bboxes2: Tensor, mode: Literal["iou", "iof"] = "iou", aligned: bool = False
) -> Tensor:
    return cvops.box_iou_quadri(first_columns(bboxes1, 8), first_columns(bboxes2, 8), mode, aligned)


def _whole_rows(dets: Tensor, boxes: Tensor, found: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    detections, kept = found
    return found if boxes is dets else (joined([dets[kept], detections[:, -1:]], 1), kept)


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    iou_threshold: float,
    labels: Tensor | None = None,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    boxes = first_columns(dets, 5)
    return _whole_rows(
        dets, boxes, cvops.nms_rotated(boxes, scores, iou_threshold, labels, clockwise)
    )


def nms_quadri(
    dets: Tensor, scores: Tensor, iou_threshold: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    boxes = first_columns(dets, 8)
    return _whole_rows(dets, boxes, cvops.nms_quadri(boxes, scores, iou_threshold, labels))
