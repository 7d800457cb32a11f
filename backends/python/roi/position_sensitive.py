"""`ps_roi_align` and `ps_roi_pool`, in which each bin of a box reads its own group of channels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.native import working_dtype
from cvops.backends.python import backend
from cvops.backends.python.roi import _roi


def split_by_bin(input: Tensor, output_size: Sequence[int]) -> Tensor:
    """Regroups (N, C * bins, H, W) into one plane per image and bin: (N * bins, C, H, W)."""
    (images, channels, height, width), bins = input.shape, output_size[0] * output_size[1]
    grouped = input.reshape(images, channels // bins, bins, height, width).transpose(1, 2)
    return grouped.reshape(images * bins, channels // bins, height, width)


def plane_of(image: Tensor, output_size: Sequence[int]) -> Tensor:
    """Returns the plane of `split_by_bin` that each bin reads, as (K, ph, pw, 1, 1)."""
    rows, columns = output_size
    row, column = _roi.count_along(1, rows, image), _roi.count_along(2, columns, image)
    return (image * rows + row) * columns + column


def align(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, sampling_ratio: int
) -> Tensor:
    planes = _roi.Planes(split_by_bin(input, output_size))
    index, *corners = _roi.columns_of(rois, planes.dtype)
    left, top, right, bottom = (corner * scale - 0.5 for corner in corners)
    image = _roi.image_of(index, input.shape[0])
    is_valid = _roi.usable(image, left, top, right, bottom)

    def sample_axis(axis: int, start: Tensor, end: Tensor, size: int) -> _roi.Axis:
        grid = output_size[axis - 1], sampling_ratio
        return _roi.lay_samples(axis, start, end - start, *grid, is_valid, -1, size + 2)

    y, x = sample_axis(1, top, bottom, planes.height), sample_axis(2, left, right, planes.width)
    pooled = _roi.average(planes, plane_of(image, output_size), y, x, sampling_ratio <= 0)
    return _roi.as_result(pooled, image, input.dtype)


def pixel_ranges(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, skip_last: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Returns each box's image, and each bin's [first, end) range of rows and of columns."""
    index, *corners = _roi.columns_of(rois, working_dtype(input))
    left, top, right, bottom = (_roi.round_away_from_zero(corner * scale) for corner in corners)
    image = _roi.image_of(index, input.shape[0])
    is_valid = _roi.usable(image, left, top, right, bottom)

    def along(axis: int, start: Tensor, end: Tensor) -> list[Tensor]:
        bins, limit = output_size[axis - 1], input.shape[axis + 1] - int(skip_last)
        size = _roi.divide((end - start).clamp(min=1), bins)
        number = _roi.count_along(axis, bins, start)
        edges = start + (number * size).floor(), start + ((number + 1) * size).ceil()
        clipped = (torch.where(edge < limit, edge, limit) for edge in edges)
        return [torch.where(is_valid & (edge > 0), edge, 0) for edge in clipped]

    return image, along(1, top, bottom), along(2, left, right)


def pool(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, skip_last: bool
) -> Tensor:
    planes = _roi.Planes(split_by_bin(input, output_size))
    image, (top, bottom), (left, right) = pixel_ranges(input, rois, output_size, scale, skip_last)
    down = _roi.range_taps(1, top, bottom, planes.height)
    across = _roi.range_taps(2, left, right, planes.width)
    sums = planes.sum_taps(plane_of(image, output_size), down, across)
    area = ((bottom - top) * (right - left)).clamp(min=1)
    return _roi.as_result(sums / area[..., 0], image, input.dtype)


backend.register("ps_roi_align", align)
backend.register("ps_roi_pool", pool)
