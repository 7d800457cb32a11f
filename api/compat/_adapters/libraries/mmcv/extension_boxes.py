"""The calls of `mmcv._ext` on boxes and polygons, for edited copies of mmcv's wrappers.

Most write into their arguments. The parameters have mmcv's names, which its callers use.
"""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

import cvops
from cvops.compat import _mmcv_quirks
from cvops.ops.boxes.nms import SoftNMSop

__all__ = [
    "box_iou_quadri",
    "convex_giou",
    "convex_iou",
    "min_area_polygons",
    "nms_match",
    "nms_quadri",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "points_in_polygons_forward",
    "softnms",
]

MODES: tuple[Literal["iou", "iof"], ...] = "iou", "iof"


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    found, kept = SoftNMSop.apply(boxes, scores, iou_threshold, sigma, min_score, method, offset)
    dets.copy_(found)
    return kept


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    return [group.tolist() for group in cvops.nms_match(dets, iou_threshold)]


def nms_rotated(
    dets: Tensor, scores: Tensor, order: Tensor, dets_sorted: Tensor, *options: Any
) -> Tensor:
    """From mmcv 2.0 the options begin with the labels, which are also the boxes' last column."""
    *_labels, iou_threshold, multi_label = options
    labels = dets[:, -1].long() if multi_label else None
    return _mmcv_quirks.nms_rotated(dets, scores, iou_threshold, labels)[1]


def nms_quadri(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    labels = dets[:, -1].long() if multi_label else None
    return _mmcv_quirks.nms_quadri(dets, scores, iou_threshold, labels)[1]


def box_iou_quadri(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    ious.copy_(_mmcv_quirks.box_iou_quadri(boxes1, boxes2, MODES[mode_flag], aligned).view_as(ious))


def convex_iou(pointsets: Tensor, polygons: Tensor, ious: Tensor) -> None:
    ious.copy_(cvops.convex_iou(pointsets, polygons))


def convex_giou(pointsets: Tensor, polygons: Tensor, output: Tensor) -> None:
    gious, slopes = cvops.convex_giou(pointsets, polygons)
    output.copy_(torch.cat([slopes, gious[:, None]], 1))


def min_area_polygons(pointsets: Tensor, polygons: Tensor) -> None:
    polygons.copy_(cvops.min_area_polygons(pointsets))


def points_in_polygons_forward(points: Tensor, polygons: Tensor, output: Tensor) -> None:
    output.copy_(cvops.points_in_polygons(points, polygons))


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, box_of_point: Tensor) -> None:
    box_of_point.copy_(cvops.points_in_boxes_part(points, boxes))


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, is_inside: Tensor) -> None:
    is_inside.copy_(cvops.points_in_boxes_all(points, boxes))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, is_inside: Tensor) -> None:
    """This one takes a single scene, and has a row for each box."""
    is_inside.copy_(cvops.points_in_boxes_all(points[None], boxes[None])[0].T)
