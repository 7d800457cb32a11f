"""The second stages of PointRCNN and Part-A2: 128 cars in each scan."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops import points_in_boxes_part
from cvops.ops.boxes3d.roiaware_pool3d import points_of_box_cells
from cvops.ops.boxes3d.roipoint_pool3d import points_of_boxes
from cvops.tools.workloads import Workload, edited_neighbours, repeat_one, zero_half
from cvops.tools.workloads.points._scenes import streets


def _scenes() -> tuple[Tensor, Tensor]:
    clouds, cars = (
        streets(2, 16384),
        torch.tensor([0, 0, -1.8, 3.9, 1.6, 1.56, 0]).repeat(2, 128, 1),
    )
    cars[..., :2], cars[..., 6] = clouds[:, :128, :2], math.pi * torch.rand(2, 128)
    return clouds, cars


def _enclose_all(boxes: Tensor) -> None:
    boxes[..., 0, :6] = torch.tensor([0, 0, -100, 400, 400, 200])


WORKLOADS = {
    "box3d_membership": Workload(points_in_boxes_part, _scenes, {}, True),
    "box3d_points": Workload(points_of_boxes, lambda: (*_scenes(), 512), {}, True),
    "box3d_cells": Workload(
        points_of_box_cells, lambda: (*(x[0] for x in _scenes()), (14, 14, 14), 128), {}, True
    ),
}
for _name, _points, _boxes in (
    ("box3d_membership", "points", "boxes"),
    ("box3d_points", "points", "boxes"),
    ("box3d_cells", "pts", "rois"),
):
    WORKLOADS |= edited_neighbours(
        WORKLOADS, _name, _points, _boxes, padded=zero_half, duplicated=repeat_one
    )
    WORKLOADS |= edited_neighbours(WORKLOADS, _name, _boxes, outsized=_enclose_all)
