from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends import python
from cvops.backends.common.core.native import working_dtype
from cvops.backends.python.roi import _roi, feature_taps, pyramid_roi_align, roi_pool
from cvops.registry.onnx import NoOnnxForm, lowerings, node

# A box here is more than a pixel off the map, and so pools to zeros.
_OFF_THE_MAP = -8.0


def _roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Tensor:
    # ONNX's RoiAlign in max mode takes the largest weighted corner, not the largest sample.
    if pool_mode == "max":
        _require_fixed_grid(sampling_ratio)
        return python.backend.kernels["roi_align"].forward(
            input, rois, output_size, spatial_scale, sampling_ratio, pool_mode, aligned
        )
    dtype = working_dtype(input)
    corners = rois[:, 1:].to(dtype) * spatial_scale
    usable = (corners.abs() <= _roi.MAX_COORDINATE).all(1, keepdim=True)
    if aligned and sampling_ratio <= 0:
        usable = usable & (corners[:, 2:] > corners[:, :2]).all(1, keepdim=True)
    return node(
        "RoiAlign",
        16,
        [input.to(dtype), torch.where(usable, corners, _OFF_THE_MAP), rois[:, 0].long()],
        [rois.shape[0], input.shape[1], *output_size],
        dtype,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=output_size[0],
        output_width=output_size[1],
        sampling_ratio=max(sampling_ratio, 0),
    ).to(input.dtype)


def _require_fixed_grid(sampling_ratio: int) -> None:
    """Rejects adaptive sampling, since a graph would have to pad every box to the largest grid."""
    if sampling_ratio <= 0:
        raise NoOnnxForm("it needs a positive sampling_ratio")


def _roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    _require_fixed_grid(sampling_ratio)
    return python.backend.kernels["roi_align_rotated"].forward(
        input, rois, output_size, spatial_scale, sampling_ratio, aligned, clockwise
    )


def _deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    _require_fixed_grid(sampling_ratio)
    return python.backend.kernels["deform_roi_pool"].forward(
        input, rois, offset, output_size, spatial_scale, sampling_ratio, gamma
    )


def _roi_pool(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, *, rounded: bool
) -> Tensor:
    """Passes each bin to MaxRoiPool as a box of its own, since that op rounds bins differently."""
    image, (top, bottom), (left, right) = roi_pool.bins(
        input, rois, output_size, spatial_scale, rounded
    )
    has_pixels = ((bottom > top) & (right > left))[..., 0]
    columns = image.clamp(min=0), left, top, right - 1, bottom - 1
    boxes = torch.cat([x[..., 0].float().expand_as(has_pixels) for x in columns], 3).view(-1, 5)
    planes, channels = input.float(), input.shape[1]
    # The runtime's maximum skips NaN, so extra channels that flag NaN are pooled too.
    is_nan = planes.isnan()
    inputs = torch.cat([torch.where(is_nan, -math.inf, planes), is_nan.float()], 1), boxes
    shape = boxes.shape[0], 2 * channels, 1, 1
    both = node("MaxRoiPool", 1, inputs, shape, torch.float32, pooled_shape=[1, 1])
    both = both.view(-1, *output_size, 2, channels)
    largest = torch.where(
        both[..., 0, :] > torch.finfo(torch.float32).min, both[..., 0, :], -math.inf
    )
    largest = torch.where(both[..., 1, :] > 0, math.nan, largest)
    return _roi.as_result(torch.where(has_pixels, largest, 0), image, input.dtype)


lowerings.update(
    roi_align=_roi_align,
    roi_align_rotated=_roi_align_rotated,
    deform_roi_pool=_deform_roi_pool,
    pyramid_roi_align=partial(pyramid_roi_align.by_levels, _roi_align),
    feature_taps=feature_taps.forward,
    roi_pool=partial(_roi_pool, rounded=False),
    roi_pool_rounded=partial(_roi_pool, rounded=True),
)
