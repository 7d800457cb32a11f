"""Weighted sums of bilinear samples, at points given in pixels."""

from __future__ import annotations

import torch
from torch import Tensor


def weighted_samples(
    value: Tensor, x: Tensor, y: Tensor, weights: Tensor, levels: Tensor, valid: Tensor | None
) -> Tensor:
    """Samples `value` bilinearly at (x, y), and sums the weighted samples over levels and points.

    `value` is (N, S, M, D), and `x`, `y` and `weights` are (N, Q, M, L, P). Each row of `levels`
    (L, 3) holds a level's height, width and first pixel. If `valid` is false, no pixel is read. The
    result is (N, Q, M, D) in the dtype of `x`.
    """
    batch, pixels, heads, channels = value.shape
    height, width, start, dtype = levels[:, :1], levels[:, 1:2], levels[:, 2:], x.dtype
    inside = (height * width > 0) & (x > -1) & (x < width) & (y > -1) & (y < height)
    if valid is not None:
        inside = inside & valid
    # `where` keeps NaN out of results and gradients, which multiplying by a mask would not.
    x, y, weights = (torch.where(inside, each, 0) for each in (x, y, weights.to(dtype)))
    left, top = x.detach().floor(), y.detach().floor()
    columns = (left.long(), 1 - (x - left)), (left.long() + 1, x - left)
    rows = (top.long(), 1 - (y - top)), (top.long() + 1, y - top)

    # The table has a row for each (image, pixel, head), and a last row of zeros that is read by
    # every corner outside the map.
    zero_row = batch * pixels * heads
    table = value.reshape(zero_row, channels).to(dtype)
    table = torch.cat([table, table.new_zeros(1, channels)])
    image = torch.arange(batch, device=value.device).view(batch, 1, 1, 1, 1)
    head = torch.arange(heads, device=value.device).view(heads, 1, 1)

    samples = table.new_zeros(())
    for row, row_weight in rows:
        for column, column_weight in columns:
            on_map = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = image * pixels + start + row * width + column
            index = torch.where(on_map, pixel * heads + head, zero_row)
            corner = table.index_select(0, index.flatten()).view(*index.shape, channels)
            samples = samples + corner * (row_weight * column_weight)[..., None]

    return (samples * weights[..., None]).sum((3, 4))
