from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops.backends import python
from cvops.backends.common.core.native import working_dtype
from cvops.backends.python.roi import _roi, feature_taps, pyramid_roi_align, roi_pool
from cvops.registry.onnx import NoOnnxForm, lowerings, node

# A box here is more than a pixel off the map, and so pools to zeros.
_OFF_THE_MAP = -8.0


def _roi_align(input: Tensor, rois: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    scale, ratio, mode, aligned = options
    if mode == "max":  # RoiAlign's is the largest weighted corner, not the largest sample
        return _with_a_fixed_grid("roi_align", 4, input, rois, size, *options)
    dtype = working_dtype(input)
    corners = rois[:, 1:].to(dtype) * scale
    usable = (corners.abs() <= _roi.MAX_COORDINATE).all(1, keepdim=True)
    if aligned and ratio <= 0:
        usable = usable & (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)
    return node(
        "RoiAlign",
        16,
        [input.to(dtype), torch.where(usable, corners, _OFF_THE_MAP), rois[:, 0].long()],
        [rois.shape[0], input.shape[1], *size],
        dtype,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=size[0],
        output_width=size[1],
        sampling_ratio=max(ratio, 0),
    ).to(input.dtype)


def _with_a_fixed_grid(op: str, ratio_at: int, *args: Any) -> Tensor:
    """A graph cannot size the grid by the boxes, and the largest would not fit in memory."""
    if args[ratio_at] <= 0:
        raise NoOnnxForm("it needs a positive sampling_ratio")
    return python.backend.kernels[op].forward(*args)


def _roi_pool(input: Tensor, rois: Tensor, size: Sequence[int], *options: Any) -> Tensor:
    """MaxRoiPool would round a box and cut it in its own way, so each bin is a box to it."""
    image, (top, bottom), (left, right) = roi_pool.bins(input, rois, size, *options)
    has_pixels = ((bottom > top) & (right > left))[..., 0]
    columns = image.clamp(min=0), left, top, right - 1, bottom - 1
    boxes = torch.cat([x[..., 0].float().expand_as(has_pixels) for x in columns], 3).view(-1, 5)
    planes, channels = input.float(), input.shape[1]
    is_nan = planes.isnan()  # which the runtime passes over, so a second pooling looks for it
    inputs = torch.cat([torch.where(is_nan, -math.inf, planes), is_nan.float()], 1), boxes
    shape = boxes.shape[0], 2 * channels, 1, 1
    both = node("MaxRoiPool", 1, inputs, shape, torch.float32, pooled_shape=[1, 1])
    both = both.view(-1, *size, 2, channels)
    largest = torch.where(
        both[..., 0, :] > torch.finfo(torch.float32).min, both[..., 0, :], -math.inf
    )
    largest = torch.where(both[..., 1, :] > 0, math.nan, largest)
    return _roi.as_result(torch.where(has_pixels, largest, 0), image, input.dtype)


lowerings.update(
    roi_align=_roi_align,
    roi_align_rotated=partial(_with_a_fixed_grid, "roi_align_rotated", 4),
    deform_roi_pool=partial(_with_a_fixed_grid, "deform_roi_pool", 5),
    pyramid_roi_align=partial(pyramid_roi_align.by_levels, _roi_align),
    feature_taps=feature_taps.forward,
    roi_pool=lambda *args: _roi_pool(*args, False),
    roi_pool_rounded=lambda *args: _roi_pool(*args, True),
)
