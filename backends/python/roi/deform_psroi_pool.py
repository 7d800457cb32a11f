from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import _roi


def forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    scale: float,
    side: int,
    output_dim: int,
    groups: int,
    parts: int,
    samples: int,
    trans_std: float,
) -> Tensor:
    # Each (image, class, region) becomes a plane of its own, and each box is repeated for each
    # class.
    images, _, height, width = input.shape
    boxes, classes = rois.shape[0], 1 if offset is None else offset.shape[1] // 2
    channels = output_dim // classes
    maps = input.reshape(images * classes, channels, groups * groups, height, width)
    planes = _roi.Planes(maps.transpose(1, 2).flatten(0, 1))
    index, *corners = _roi.columns_of(
        rois[:, None].expand(-1, classes, -1).flatten(0, 1), planes.dtype
    )
    x1, y1, x2, y2 = map(_roi.round_away_from_zero, corners)
    left, top, right, bottom = (corner * scale - 0.5 for corner in (x1, y1, x2 + 1, y2 + 1))
    image = _roi.image_of(index, images)
    is_valid = _roi.usable(image, left, top, right, bottom)

    row, column = _roi.count_along(1, side, image), _roi.count_along(2, side, image)
    plane = image * classes + _roi.count_along(0, boxes * classes, image) % classes
    plane = (plane * groups + row * groups // side) * groups + column * groups // side
    if offset is not None:
        part = torch.arange(side, device=input.device) * parts // side
        offset = offset.to(planes.dtype).index_select(2, part).index_select(3, part)
        offset = offset.reshape(boxes * classes, 2, side, side, 1, 1)

    def taps(axis: int, start: Tensor, end: Tensor, size: int) -> _roi.Taps:
        extent = torch.where(is_valid, end - start, 0).clamp(min=0.1)
        bin_size = _roi.divide(extent, side)
        origin = start + _roi.count_along(axis, side, start) * bin_size
        if offset is not None:
            origin = origin + trans_std * extent * offset[:, 2 - axis]
        step = _roi.divide(bin_size, samples)
        positions = origin + _roi.count_along(axis + 2, samples, start) * step
        keep = is_valid & _roi.is_near(positions, size, border=0.5)
        found = _roi.bilinear_taps(axis, positions, keep, size)
        # A bin is the mean of those of its samples that are on the map.
        return found._replace(weights=found.weights / keep.sum(axis + 2, keepdim=True).clamp(min=1))

    pooled = planes.sum_taps(plane, taps(1, top, bottom, height), taps(2, left, right, width))
    return _roi.as_result(pooled, image, input.dtype).view(boxes, output_dim, side, side)


backend.register("deform_psroi_pool", forward)
