from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import _roi


def _side(first: Tensor, last: Tensor, scale: float, rounded: bool) -> tuple[Tensor, Tensor]:
    if not rounded:
        return first * scale, (last + 1) * scale
    start, end = (_roi.round_away_from_zero(each * scale) for each in (first, last))
    return start, torch.maximum(start, end) + 1


def forward(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, rounded: bool = False
) -> Tensor:
    planes = _roi.Planes(input)
    index, x1, y1, x2, y2 = _roi.columns_of(rois, planes.dtype)
    (left, right), (top, bottom) = _side(x1, x2, scale, rounded), _side(y1, y2, scale, rounded)
    image = _roi.image_of(index, planes.count)
    live = _roi.usable(image, left, top, right, bottom) & (right > left) & (bottom > top)

    def lay(axis: int, start: Tensor, end: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Each bin's pixels along an axis, padded to one length, and which are not padding."""
        bins = output_size[axis - 1]
        bin_size, number = _roi.divide(end - start, bins), _roi.count_along(axis, bins, start)
        before, after = (0, start) if rounded else (start, 0)  # a whole start is added exactly
        edges = (number * bin_size + before).floor(), ((number + 1) * bin_size + before).ceil()
        first, last = (torch.where(live, edge + after, 0).clamp(0, size).long() for edge in edges)
        pixels = first + _roi.count_along(axis + 2, _roi.longest(last - first, size + 1), first)
        return pixels, pixels < last

    def pool(in_y: Tensor, in_x: Tensor, image: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return _roi.largest(planes.read(image, row, column, in_y & in_x), in_y & in_x)

    (rows, in_y), (columns, in_x) = (
        lay(1, top, bottom, planes.height),
        lay(2, left, right, planes.width),
    )
    pooled = _roi.by_size(pool, planes, in_y, in_x, image, rows, columns)
    return _roi.as_result(pooled, image, input.dtype)


backend.register("roi_pool", forward)
backend.register("roi_pool_rounded", partial(forward, rounded=True))
