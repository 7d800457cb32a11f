"""The square window around each pixel of a map, as entries for the functions of `_rows.py`."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python.core._rows import index_dtype


def windows(
    maps: Tensor, reach: int, dilation: tuple[int, int] = (1, 1), scale: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a table with a row for each pixel of the maps (N, C, H, W), an index and `keep`.

    The index is (N, H * scale, W * scale, side, side), for windows of `2 * reach + 1` pixels a
    side, each repeated `scale` times along both axes. `keep` is false off the map.
    """
    images, channels, height, width = maps.shape
    table = maps.permute(0, 2, 3, 1).reshape(images * height * width, channels)
    integers = index_dtype(table.shape[0] + reach * max(dilation))

    def arange(count: int) -> Tensor:
        return torch.arange(count, dtype=integers, device=maps.device)

    steps = arange(2 * reach + 1) - reach
    rows = (arange(height * scale) // scale)[:, None, None, None] + steps[:, None] * dilation[0]
    columns = (arange(width * scale) // scale)[:, None, None] + steps * dilation[1]
    index = (arange(images)[:, None, None, None, None] * height + rows) * width + columns
    keep = ((rows >= 0) & (rows < height)) & ((columns >= 0) & (columns < width))
    return table, index, keep.expand_as(index)
