from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cvops.backends.common.core.native import working_dtype
from cvops.backends.python import backend
from cvops.backends.python.core._rows import gathered
from cvops.backends.python.points.rows import with_spare_row
from cvops.backends.python.roi import _roi


def _box_span(first: Tensor, last: Tensor, scale: float, rounded: bool) -> tuple[Tensor, Tensor]:
    if not rounded:
        return first * scale, (last + 1) * scale
    start, end = (_roi.round_away_from_zero(each * scale) for each in (first, last))
    return start, torch.maximum(start, end) + 1


def _bin_edges(
    axis: int, bins: int, side: tuple[Tensor, Tensor], rounded: bool
) -> tuple[Tensor, Tensor]:
    start, end = side
    bin_size, number = _roi.divide(end - start, bins), _roi.count_along(axis, bins, start)
    # A rounded start is an integer, so it is added after the floor and ceiling, where that is
    # exact.
    before, after = (0, start) if rounded else (start, 0)
    first, last = (number * bin_size + before).floor(), ((number + 1) * bin_size + before).ceil()
    return first + after, last + after


def bins(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, rounded: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Returns each box's image, and each bin's [first, last) range of rows and of columns."""
    index, x1, y1, x2, y2 = _roi.columns_of(rois, working_dtype(input))
    across, down = _box_span(x1, x2, scale, rounded), _box_span(y1, y2, scale, rounded)
    image = _roi.image_of(index, input.shape[0])
    is_valid = _roi.usable(image, *across, *down) & (across[1] > across[0]) & (down[1] > down[0])

    def on_the_map(axis: int, side: tuple[Tensor, Tensor]) -> list[Tensor]:
        edges = _bin_edges(axis, output_size[axis - 1], side, rounded)
        return [torch.where(is_valid, edge, 0).clamp(0, input.shape[axis + 1]) for edge in edges]

    return image, on_the_map(1, down), on_the_map(2, across)


def forward(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float, rounded: bool = False
) -> Tensor:
    planes = _roi.Planes(input)
    image, (top, bottom), (left, right) = bins(input, rois, output_size, scale, rounded)
    rows = _roi.range_taps(1, top, bottom, planes.height)
    columns = _roi.range_taps(2, left, right, planes.width)
    # An empty bin reads the row of zeros after the table.
    table, spare = with_spare_row(planes.table, 0), planes.table.shape[0]

    def winners(in_y: Tensor, in_x: Tensor, image: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Returns the pixel of each channel's first maximum, where NaN beats every number."""
        index, exists = planes.index(image, row, column).flatten(3), (in_y & in_x).flatten(3)
        # The padding repeats the bin's first pixel, so it never comes first among equals.
        index = torch.where(exists, index, torch.where(exists[..., :1], index[..., :1], spare))
        return index.gather(3, gathered(table.detach(), index).argmax(3))

    grid = rows.exists, columns.exists, image, rows.pixels, columns.pixels
    pixels = _roi.by_size(winners, planes.channels, *grid)
    pooled = table.gather(0, pixels.flatten(0, 2).long()).view(pixels.shape)
    return _roi.as_result(pooled, image, input.dtype)


backend.register("roi_pool", forward)
backend.register("roi_pool_rounded", partial(forward, rounded=True))
