"""RoI align, and deformable RoI pooling, which is RoI align with each bin moved."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import _roi


def forward(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
    offset: Tensor | None = None,
    gamma: float = 0,
) -> Tensor:
    planes = _roi.Planes(input)
    index, *corners = _roi.columns_of(rois, planes.dtype)
    left, top, right, bottom = (corner * scale - 0.5 * aligned for corner in corners)
    image = _roi.image_of(index, planes.count)
    is_valid = _roi.usable(image, left, top, right, bottom)

    def sample_axis(axis: int, start: Tensor, end: Tensor, size: int) -> _roi.Axis:
        extent = torch.where(is_valid, end - start, 0)
        extent = extent if aligned else extent.clamp(min=1)
        shift = None
        if offset is not None:
            shift = gamma * extent * offset[:, 2 - axis, :, :, None, None].to(planes.dtype)
        bins = output_size[axis - 1]
        return _roi.lay_samples(
            axis, start, extent, bins, sampling_ratio, is_valid, -1, size + 2, shift
        )

    def largest(in_y: Tensor, in_x: Tensor, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
        exists = in_y & in_x
        return _roi.largest(planes.interpolate(image, y, x, exists & planes.covers(y, x)), exists)

    y, x = sample_axis(1, top, bottom, planes.height), sample_axis(2, left, right, planes.width)
    if pool_mode == "avg":
        pooled = _roi.average(planes, image, y, x, sampling_ratio <= 0)
    else:
        grid = y.exists, x.exists, image, y.positions, x.positions
        pooled = _roi.by_size(largest, planes.numbers_per_sample(is_summed=False), *grid)
    return _roi.as_result(pooled, image, input.dtype)


def deformable_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    return forward(input, rois, output_size, scale, sampling_ratio, "avg", True, offset, gamma)


backend.register("roi_align", forward)
backend.register("deform_roi_pool", deformable_forward)
