"""Replacements for the `forward` of those mmcv layers whose Python code is slow or has a bug.

The adapter copies these onto mmcv's classes. No checkpoint can depend on the bugs, which are
crashes, lost rows, cancellation errors and ignored arguments.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

import cvops
from cvops.compat import Declined
from cvops.ops.core._arguments import joined


def _function(module: str, name: str) -> Any:
    """Looks a function up in mmcv's module, where an exporter or a hook may have replaced it."""
    return getattr(sys.modules[f"mmcv.ops.{module}"], name)


def roi_align(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    """mmcv's version ignores `pool_mode` when `use_torchvision` is set."""
    grid = self.output_size, self.spatial_scale, self.sampling_ratio
    if self.use_torchvision and self.pool_mode == "avg":
        from torchvision.ops import roi_align as average

        return average(input, rois, *grid, self.aligned)
    return _function("roi_align", "roi_align")(input, rois, *grid, self.pool_mode, self.aligned)


def deform_roi_pool_pack(self: Any, input: Tensor, rois: Tensor) -> Tensor:
    """Serves the plain and the modulated Pack. mmcv's versions fail when there are no boxes."""
    pool = _function("deform_roi_pool", "deform_roi_pool")
    options = self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma
    features, count = pool(input, rois, None, *options).flatten(1), rois.shape[0]
    pooled = pool(input, rois, self.offset_fc(features).view(count, 2, *self.output_size), *options)
    if not hasattr(self, "mask_fc"):
        return pooled
    return pooled * self.mask_fc(features).view(count, 1, *self.output_size)


def deform_conv(self: Any, x: Tensor, offset: Tensor) -> Tensor:
    """mmcv's version pads an input smaller than the kernel, and does so wrongly with a stride."""
    geometry = self.stride, self.padding, self.dilation, self.groups, self.deform_groups
    convolve = _function("deform_conv", "deform_conv2d")
    return convolve(x, offset, self.weight, *geometry, False, self.im2col_step)


def dynamic_scatter(self: Any, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
    """mmcv's version takes the batch size from the last row, and loses any higher clouds."""
    return self.forward_single(points, coors)


def sample_by_features(self: Any, points: Tensor, features: Tensor | None, npoint: int) -> Tensor:
    """mmcv's version subtracts large squares, so its distances are noise far from the origin."""
    if features is None:
        raise AssertionError("features is None; expected a tensor for 'F-FPS'")
    return cvops.furthest_point_sample(joined([points, features.mT], 2), npoint)


def masked_conv(self: Any, input: Tensor, mask: Tensor | None = None) -> Tensor:
    """mmcv's version ignores the dilation when there is a mask."""
    if mask is None:
        return nn.Conv2d.forward(self, input)
    cvops.MaskedConv2d._check_for_mask(self)
    convolve = _function("masked_conv", "masked_conv2d")
    return convolve(input, mask, self.weight, self.bias, self.padding, self.stride)


def attention(
    self: Any,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    identity: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    reference_points: Tensor | None = None,
    spatial_shapes: Tensor | None = None,
    level_start_index: Tensor | None = None,
    **ignored: Any,
) -> Tensor:
    """mmcv's version is not fused, and synchronises to check the levels' sizes."""
    if "residual" in ignored:
        raise Declined("it is given the deprecated keyword residual")
    if not (
        _is_table(spatial_shapes, (self.num_levels, 2), query)
        and (level_start_index is None or _is_table(level_start_index, (self.num_levels,), query))
        and isinstance(reference_points, Tensor)
        and reference_points.dim() == 4
        and reference_points.is_floating_point()
    ):
        raise Declined("its levels or reference points are not in the usual form")
    operands = query, key, value, identity, query_pos, key_padding_mask, reference_points
    forward = cvops.MultiScaleDeformableAttention.forward
    return forward(self, *operands, spatial_shapes, level_start_index)


def _is_table(table: Any, shape: tuple[int, ...], query: Tensor) -> bool:
    return (
        isinstance(table, Tensor)
        and table.shape == shape
        and table.dtype in (torch.int32, torch.int64)
        and table.device == query.device
    )
