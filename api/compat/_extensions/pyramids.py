"""Replaces detectors' loops over the levels of a feature pyramid with one `pyramid_roi_align`.

Each replacement raises `ValueError` for a pooler that it cannot match, and the original then runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from cvops import pyramid_roi_align
from cvops.compat._patching import replace_forward
from cvops.compat.torchvision import as_rois
from cvops.registry.torch_internals import may_have_hooks


def _options(layers: Sequence[Any], home: str) -> tuple[Any, list[float], int, bool]:
    """Returns `pyramid_roi_align`'s options, for layers with no hooks that differ only in scale."""
    settings = {(tuple(x.output_size), x.sampling_ratio, x.aligned) for x in layers}
    for layer in layers:
        is_average = getattr(layer, "pool_mode", "avg") == "avg"
        if may_have_hooks(layer) or not (is_average and type(layer).__module__ == home):
            raise ValueError(layer)
    ((size, ratio, aligned),) = settings
    return size, [layer.spatial_scale for layer in layers], ratio, aligned


def _is_wide(maps: Tensor) -> bool:
    """Whether the maps are float32 or float64.

    With 16-bit maps the projects round their boxes, so only their own rule gives the same levels.
    """
    return maps.dtype is torch.float32 or maps.dtype is torch.float64


def _of_mmdet(
    known_rule: Any,
    self: Any,
    feats: Sequence[Tensor],
    rois: Tensor,
    roi_scale_factor: float | None = None,
) -> Tensor:
    options = _options(list(self.roi_layers)[: len(feats)], "mmcv.ops.roi_align")
    rois, levels = rois.type_as(feats[0]), None
    if len(feats) < 2 or getattr(self, "fp16_enabled", False):
        raise ValueError(self)
    is_usual = roi_scale_factor is None and type(self).map_roi_levels is known_rule
    if not (is_usual and _is_wide(feats[0])):
        levels = self.map_roi_levels(rois, len(feats))
    if roi_scale_factor is not None:
        rois = self.roi_rescale(rois, roi_scale_factor)
    return pyramid_roi_align(feats, rois, *options, float(self.finest_scale), levels)


def _of_detectron2(module: Any, self: Any, x: list[Tensor], box_lists: list[Any]) -> Tensor:
    options = _options(list(self.level_poolers), "detectron2.layers.roi_align")
    if len(x) < 2 or len(box_lists) != len(x[0]):
        raise ValueError(self)
    rule = self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    levels = None if _is_wide(x[0]) else module.assign_boxes_to_levels(box_lists, *rule)
    rois = as_rois([boxes.tensor for boxes in box_lists]).to(x[0].dtype)
    finest = self.canonical_box_size * 2.0 ** (self.min_level - self.canonical_level)
    return pyramid_roi_align(x, rois, *options, finest, levels)


def of_torchvision(
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: list[float],
    mapper: Any,
) -> Tensor:
    if len(x_filtered) < 2:
        raise ValueError(x_filtered)
    is_usual = (
        type(mapper).__module__ == "torchvision.ops.poolers"
        and mapper.eps == 1e-6
        and mapper.k_max - mapper.k_min + 1 == len(x_filtered)
    )
    if is_usual and _is_wide(boxes[0]):
        rule = mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0), None
    else:
        rule = 1.0, mapper(boxes)
    options = output_size, scales, sampling_ratio, False
    return pyramid_roi_align(x_filtered, as_rois(boxes), *options, *rule)


def _patch(module: ModuleType) -> None:
    if module.__name__.startswith("detectron2."):
        replace_forward(module.ROIPooler, "self x box_lists", partial(_of_detectron2, module))
    else:
        kind = module.SingleRoIExtractor
        ours = partial(_of_mmdet, kind.map_roi_levels)
        replace_forward(kind, "self feats rois roi_scale_factor", ours)
