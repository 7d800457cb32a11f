"""Oriented RepPoints and its losses, on the 21,824 locations of an aerial tile of 1024 x 1024."""

from __future__ import annotations

import math

import torch
from torch import Tensor

import cvops
from cvops.tools.workloads import Workload, edited_neighbours, repeat_one, zero_half

_LOCATIONS = 21_824
_SQUARE = [[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]]


def _boxes(count: int) -> Tensor:
    """Returns rotated boxes in row-major order over the tile, as a dense head predicts them."""
    pixels = torch.arange(count) * (1024**2 / 8 / count)
    centres = torch.stack([pixels % 1024, pixels // 1024 * 8], 1)
    return torch.cat(
        [centres, 12 + 90 * torch.rand(count, 2) ** 2, math.pi * torch.rand(count, 1)], 1
    )


def _to_image_coordinates(boxes: Tensor, offsets: Tensor) -> Tensor:
    (u, v), cos, sin = (
        (offsets * boxes[:, None, 2:4]).unbind(2),
        boxes[:, 4:].cos(),
        boxes[:, 4:].sin(),
    )
    return (boxes[:, None, :2] + torch.stack([u * cos - v * sin, u * sin + v * cos], 2)).flatten(1)


def _corners(boxes: Tensor) -> Tensor:
    return _to_image_coordinates(boxes, torch.tensor(_SQUARE))


def _point_sets(boxes: Tensor) -> Tensor:
    return _to_image_coordinates(boxes, torch.rand(len(boxes), 9, 2) - 0.5)


def _objects() -> Tensor:
    return _corners(_boxes(_LOCATIONS)[torch.randperm(_LOCATIONS)[:64]])


def _positives() -> tuple[Tensor, Tensor]:
    boxes = _boxes(2000)
    return _point_sets(boxes), _corners(boxes)


def _predictions() -> tuple[Tensor, Tensor]:
    targets = _boxes(4096)[None]
    return (
        targets + torch.randn_like(targets) * torch.tensor([3, 3, 2, 2, 0.1])
    ).requires_grad_(), targets


def _enlarge_one(corners: Tensor) -> None:
    corners[0] = 1e5 * torch.tensor(_SQUARE).flatten()


WORKLOADS = {
    "quadri_iou": Workload(
        cvops.box_iou_quadri, lambda: (_objects(), _corners(_boxes(_LOCATIONS))), {}, True
    ),
    "quadri_nms": Workload(
        cvops.nms_quadri, lambda: (_corners(_boxes(2000)), torch.rand(2000), 0.1), {}, True
    ),
    "convex_iou": Workload(
        cvops.convex_iou, lambda: (_point_sets(_boxes(_LOCATIONS)), _objects()), {}, True
    ),
    "convex_giou": Workload(cvops.convex_giou, _positives, {}, True),
    "min_area_polygons": Workload(
        cvops.min_area_polygons, lambda: (_point_sets(_boxes(_LOCATIONS)),), {}, True
    ),
    "points_in_polygons": Workload(
        cvops.points_in_polygons, lambda: (_boxes(_LOCATIONS)[:, :2], _objects()), {}, True
    ),
    "rotated_iou_loss": Workload(cvops.diff_iou_rotated_2d, _predictions, {}, True),
}
for _name, _edited in {
    "quadri_iou": ("bboxes1", "bboxes2"),
    "quadri_nms": ("dets",),
    "convex_iou": ("pointsets", "polygons"),
    "convex_giou": ("pointsets", "polygons"),
    "min_area_polygons": ("pointsets",),
    "points_in_polygons": ("polygons",),
    "rotated_iou_loss": ("box1", "box2"),
}.items():
    WORKLOADS |= edited_neighbours(
        WORKLOADS, _name, *_edited, padded=zero_half, duplicated=repeat_one
    )
for _name, _enlarged in (
    ("quadri_iou", "bboxes1"),
    ("quadri_nms", "dets"),
    ("convex_iou", "polygons"),
):
    WORKLOADS |= edited_neighbours(WORKLOADS, _name, _enlarged, outsized=_enlarge_one)
