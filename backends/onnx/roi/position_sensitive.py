"""ONNX has no position-sensitive operator, so these two are built on its RoiAlign."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.onnx.roi.roi import _roi_align
from cvops.backends.python.roi import _roi, position_sensitive
from cvops.registry.onnx import lowerings


def _ps_roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> Tensor:
    """Only RoiAlign can size the grid of samples by the box, so adaptive sampling needs it.

    It pools every channel in every bin, and each bin then keeps its own channels.
    """
    if sampling_ratio > 0:
        return position_sensitive.align(input, rois, output_size, spatial_scale, sampling_ratio)
    pooled = _roi_align(input, rois, output_size, spatial_scale, sampling_ratio, "avg", True)
    channels, bins = input.shape[1], output_size[0] * output_size[1]
    channel = torch.arange(channels, device=input.device)
    kept = pooled.reshape(-1, channels * bins).index_select(1, channel * bins + channel % bins)
    return kept.reshape(-1, channels // bins, *output_size)


def _ps_roi_pool(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, skip_last: bool
) -> Tensor:
    """Passes each bin to RoiAlign as a box, whose adaptive samples fall one on each pixel."""
    image, (top, bottom), (left, right) = position_sensitive.pixel_ranges(
        input, rois, output_size, spatial_scale, skip_last
    )
    plane = position_sensitive.plane_of(image.clamp(min=0), output_size)[..., 0].to(top.dtype)
    corners = [each[..., 0].expand_as(plane) for each in (left, top, right, bottom)]
    boxes = torch.cat([plane, *corners], 3).view(-1, 5)
    planes = position_sensitive.split_by_bin(input, output_size)
    pooled = _roi_align(planes, boxes, (1, 1), 1.0, 0, "avg", True)
    return _roi.as_result(pooled.view(-1, *output_size, planes.shape[1]), image, input.dtype)


lowerings.update(ps_roi_align=_ps_roi_align, ps_roi_pool=_ps_roi_pool)
