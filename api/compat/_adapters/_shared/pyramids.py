"""Replaces detectors' loops over the levels of a feature pyramid with one `pyramid_roi_align`.

Each replacement declines a pooler that it cannot match, and the project's own loop then runs.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops import pyramid_roi_align
from cvops.compat import Declined
from cvops.compat._adapters._shared.roi_limits import check_pooling
from cvops.compat.torchvision import as_rois
from cvops.ops.roi.pyramid_roi_align import _MAX_LEVELS
from cvops.registry.torch_internals import may_have_hooks


def _check_maps(maps: Sequence[Tensor], scales: Sequence[Any] | None) -> None:
    if not 2 <= len(maps) <= _MAX_LEVELS:
        raise Declined(f"it has one level, or more than {_MAX_LEVELS}")
    if scales is None or len(scales) != len(maps):
        raise Declined("it has another number of scales than of levels")
    dtype, sizes = maps[0].dtype, maps[0].shape[:2]
    if any(each.dtype != dtype or each.shape[:2] != sizes for each in maps):
        raise Declined("its levels differ in dtype, batch or channels")


def _options(layers: Sequence[Any], kind: Any) -> tuple[Any, list[float], int, bool]:
    """Returns `pyramid_roi_align`'s options, for layers with no hooks that differ only in scale."""
    for layer in layers:
        if type(layer) is not kind or getattr(layer, "pool_mode", "avg") != "avg":
            raise Declined("its layers are not the average RoIAlign")
        if may_have_hooks(layer):
            raise Declined("its layers have hooks")
    settings = [(tuple(x.output_size), x.sampling_ratio, x.aligned) for x in layers]
    if any(each != settings[0] for each in settings):
        raise Declined("its layers differ in more than their scale")
    size, ratio, aligned = settings[0]
    return size, [layer.spatial_scale for layer in layers], ratio, aligned


def _is_wide(maps: Tensor) -> bool:
    """Whether the maps are float32 or float64.

    With 16-bit maps the projects round their boxes, so only their own rule gives the same levels.
    """
    return maps.dtype is torch.float32 or maps.dtype is torch.float64


def of_mmdet(
    known_rule: Any,
    /,
    self: Any,
    feats: Sequence[Tensor],
    rois: Tensor,
    roi_scale_factor: float | None = None,
) -> Tensor:
    layers = list(self.roi_layers)[: len(feats)]
    _check_maps(feats, layers)
    if getattr(self, "fp16_enabled", False):
        raise Declined("it casts its inputs to float32")
    options = _options(layers, getattr(sys.modules.get("mmcv.ops.roi_align"), "RoIAlign", None))
    rois, levels = rois.type_as(feats[0]), None
    is_usual = getattr(self.map_roi_levels, "__func__", None) is known_rule
    if not (is_usual and roi_scale_factor is None and _is_wide(feats[0])):
        levels = self.map_roi_levels(rois, len(feats))
    if roi_scale_factor is not None:
        rois = self.roi_rescale(rois, roi_scale_factor)
    return pyramid_roi_align(feats, rois, *options, float(self.finest_scale), levels)


def of_detectron2(
    module: Any, layer: type, known_rule: Any, /, self: Any, x: list[Tensor], box_lists: list[Any]
) -> Tensor:
    layers = list(self.level_poolers)
    _check_maps(x, layers)
    options = _options(layers, layer)
    if not box_lists or len(box_lists) != len(x[0]):
        raise Declined("it has no images, or boxes for another number of them")
    rule = self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
    is_usual = module.assign_boxes_to_levels is known_rule and _is_wide(x[0])
    levels = None if is_usual else module.assign_boxes_to_levels(box_lists, *rule)
    rois = as_rois([boxes.tensor for boxes in box_lists]).to(x[0].dtype)
    finest = self.canonical_box_size * 2.0 ** (self.min_level - self.canonical_level)
    return pyramid_roi_align(x, rois, *options, finest, levels)


def of_torchvision(
    known_mapper: Any,
    /,
    x_filtered: list[Tensor],
    boxes: list[Tensor],
    output_size: Sequence[int],
    sampling_ratio: int,
    scales: list[float],
    mapper: Any,
) -> Tensor:
    _check_maps(x_filtered, scales)
    check_pooling(x_filtered[0], boxes, output_size, scales[0], sampling_ratio)
    is_usual = (
        type(mapper) is known_mapper
        and mapper.eps == 1e-6
        and mapper.k_max - mapper.k_min + 1 == len(x_filtered)
    )
    if is_usual and _is_wide(boxes[0]):
        rule = mapper.s0 * 2.0 ** (mapper.k_min - mapper.lvl0), None
    else:
        rule = 1.0, mapper(boxes)
    options = output_size, scales, sampling_ratio, False
    return pyramid_roi_align(x_filtered, as_rois(boxes), *options, *rule)
