from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, pixels, heads, channels = value.shape
    _, queries, _, levels, points, _ = locations.shape
    dtype = torch.promote_types(value.dtype, torch.float32)
    valid = _levels_tile(shapes, starts, pixels)
    height, width, start = shapes[:, :1], shapes[:, 1:], starts[:, None]

    x = locations[..., 0].to(dtype) * width - 0.5
    y = locations[..., 1].to(dtype) * height - 0.5
    inside = valid & (height * width > 0) & (x > -1) & (x < width) & (y > -1) & (y < height)
    # Selected, not multiplied by a mask, so that NaN reaches neither results nor gradients.
    x, y, weights = (torch.where(inside, each, 0) for each in (x, y, weights.to(dtype)))
    left, top = x.detach().floor(), y.detach().floor()
    columns = (left.long(), 1 - (x - left)), (left.long() + 1, x - left)
    rows = (top.long(), 1 - (y - top)), (top.long() + 1, y - top)

    # One row for each image, pixel and head, and then one of zeros for all that lies outside.
    zero_row = batch * pixels * heads
    table = value.reshape(zero_row, channels).to(dtype)
    table = torch.cat([table, table.new_zeros(1, channels)])
    image = torch.arange(batch, device=value.device).view(batch, 1, 1, 1, 1)
    head = torch.arange(heads, device=value.device).view(heads, 1, 1)

    samples = table.new_zeros(())
    for row, row_share in rows:
        for column, column_share in columns:
            on_map = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = image * pixels + start + row * width + column
            index = torch.where(on_map, pixel * heads + head, zero_row)
            corner = table.index_select(0, index.flatten()).view(*index.shape, channels)
            samples = samples + corner * (row_share * column_share)[..., None]

    terms = (samples * weights[..., None]).view(batch, queries, heads, levels * points, channels)
    output = terms.sum(3) * torch.where(valid, 1.0, torch.nan).to(dtype)
    return output.view(batch, queries, heads * channels).to(value.dtype)


def _levels_tile(shapes: Tensor, starts: Tensor, pixels: int) -> Tensor:
    """Whether the levels cover all pixels exactly once."""
    areas = shapes[:, 0] * shapes[:, 1]
    ends, used = starts + areas, (shapes != 0).all(1)
    within = (shapes <= pixels).all(1) & (starts >= 0) & (starts <= pixels - areas)
    overlaps = used & used[:, None] & (starts < ends[:, None]) & (starts[:, None] < ends)
    each_meets_itself_alone = overlaps.sum() == used.sum()
    return (
        (shapes >= 0).all() & (within | ~used).all() & (areas.sum() == pixels)
    ) & each_meets_itself_alone


backend.register("ms_deform_attn", forward)
