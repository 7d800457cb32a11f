"""Mask R-CNN's pooling from four levels of two 800 x 1344 images."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

import cvops
from cvops.tools.workloads import Workload, edited_neighbours, repeat_one, zero_half

_SCALES = 1 / 4, 1 / 8, 1 / 16, 1 / 32


def _arguments(count: int, bins: int) -> tuple[Any, ...]:
    maps = [torch.randn(2, 256, int(800 * x), int(1344 * x)).requires_grad_() for x in _SCALES]
    sides = 16 * 2 ** (5.3 * torch.rand(count, 1) + 0.6 * torch.rand(count, 2) - 0.3)
    low = torch.rand(count, 2) * (torch.tensor([1344, 800]) - sides)
    images = torch.arange(count)[:, None] * 2 // count
    return torch.cat([images, low, low + sides], 1), bins, *maps


def _fused(rois: Tensor, bins: int, *maps: Tensor) -> Tensor:
    return cvops.pyramid_roi_align(maps, rois, bins, _SCALES)


def _level_by_level(rois: Tensor, bins: int, *maps: Tensor) -> Tensor:
    """Pools each level in turn, as detectors do, with cvops' own `roi_align`."""
    sizes = (rois[:, 3:] - rois[:, 1:3]).prod(1).sqrt()
    levels = (sizes / 56 + 1e-6).log2().floor().clamp(0, len(maps) - 1)
    pooled = maps[0].new_zeros(len(rois), maps[0].shape[1], bins, bins)
    for level, (features, scale) in enumerate(zip(maps, _SCALES)):
        (on_level,) = torch.where(levels == level)
        pooled[on_level] = cvops.roi_align(features, rois[on_level], bins, scale)
    return pooled


_PEERS = {"loop": lambda: _level_by_level}
WORKLOADS = {
    "pyramid_box": Workload(_fused, partial(_arguments, 1024, 7), _PEERS, True),
    "pyramid_mask": Workload(_fused, partial(_arguments, 200, 14), _PEERS),
}
WORKLOADS |= edited_neighbours(
    WORKLOADS,
    "pyramid_box",
    "rois",
    padded=zero_half,
    duplicated=repeat_one,
    outsized=lambda x: x[0, 3:].fill_(1e5),
)
