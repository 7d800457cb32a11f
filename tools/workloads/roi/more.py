"""A tracker's precise pooling, BorderDet's borders, and the orientations of ReDet and S2ANet."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.ops.roi.riroi_align_rotated import blend_orientations
from cvops.ops.roi.rotated_feature_align import feature_taps
from cvops.tools.workloads import Workload, edited_neighbours, neighbours, repeat_one, zero_half


def _corners(*count: int, side: float) -> Tensor:
    low = torch.rand(*count, 2) * side / 2
    return torch.cat([low, low + 1 + torch.rand(*count, 2) * side / 2], -1)


def _prroi_arguments(channels: int = 256) -> tuple[Any, ...]:
    rois = torch.cat([torch.arange(32.0).repeat_interleave(16)[:, None], _corners(512, side=36)], 1)
    return torch.randn(32, channels, 36, 36).requires_grad_(), rois, (5, 5), 1.0


def _border_arguments(channels: int = 512) -> tuple[Any, ...]:
    return torch.randn(2, channels, 50, 84).requires_grad_(), _corners(2, 50 * 84, side=50), 10


def _filters() -> tuple[Tensor, Tensor]:
    return torch.randn(32, 256, 1, 3, 3).requires_grad_(), (
        torch.rand(9, 8).argsort(0) + 1
    ).int().view(1, 3, 3, 8)


def _refined_boxes() -> tuple[Any, ...]:
    return torch.rand(2, 128, 128, 5) * 1024, 1 / 8, 1


def _enlarge_one(boxes: Tensor) -> None:
    boxes[..., 0, -4:] = torch.tensor([-1e5, -1e5, 1e5, 1e5])


WORKLOADS = {
    "feature_taps": Workload(feature_taps, _refined_boxes, {}, True),
    "prroi_pool": Workload(cvops.prroi_pool, _prroi_arguments, {}, True),
    "border_align": Workload(cvops.border_align, _border_arguments, {}, True),
    "blend_orientations": Workload(
        blend_orientations,
        lambda: (torch.randn(1024, 256, 7, 7).requires_grad_(), torch.randn(1024), 8),
        {},
        True,
    ),
    "rotated_filter": Workload(cvops.active_rotated_filter, _filters, {}, True),
}
for _name, _make, _boxes in (
    ("prroi_pool", _prroi_arguments, "rois"),
    ("border_align", _border_arguments, "boxes"),
):
    WORKLOADS |= neighbours(WORKLOADS, _name, four_channels=partial(_make, 4))
    WORKLOADS |= edited_neighbours(
        WORKLOADS, _name, _boxes, padded=zero_half, duplicated=repeat_one, outsized=_enlarge_one
    )
