"""Weighted sums of bilinear samples, at points given in pixels."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python.core._rows import index_dtype, weighted_rows
from cvops.registry.torch_internals import untraced


def weighted_samples(
    value: Tensor, points: Tensor, weights: Tensor, sides: Tensor, starts: Tensor, outside: Tensor
) -> Tensor:
    """Samples `value` bilinearly, and sums the weighted samples over levels and points.

    Args:
        value: (N, S, M, D).
        points: (N, Q, M, L, P, 2), as (x, y).
        weights: (N, Q, M, L, P).
        sides: each level's width and height, (L, 1, 2). With -1 the level has no point inside.
        starts: each level's first pixel, (L,).
        outside: a 0-D tensor that stands in for the weight of a point outside its level.

    Returns:
        (N, Q, M, D), in the dtype of the points.
    """
    batch, pixels, heads, channels = value.shape
    # The table has a row for each (image, pixel, head).
    table = value.reshape(batch * pixels * heads, channels).to(points.dtype)
    integers = index_dtype(table.shape[0])
    sides = sides.to(integers)

    def arange(count: int) -> Tensor:
        return torch.arange(count, dtype=integers, device=value.device)

    inside = ((points > -1) & (points < sides)).all(5, keepdim=True)
    # `where` keeps NaN out of results and gradients, which multiplying by a mask would not. Both
    # pixels around -2 are off the map.
    points = torch.where(inside, points, -2)
    weights = torch.where(inside, weights.to(points.dtype)[..., None], outside)

    # These have two last axes: x or y, and the lower or the upper pixel.
    low = points.detach().floor()
    fraction = points - low
    shares = torch.stack([1 - fraction, fraction], 6)
    around = low.to(integers)[..., None] + arange(2)
    on_map = (around >= 0) & (around < sides[..., None])

    # These have two last axes: the corner's row, and its column.
    image, head = arange(batch).view(batch, 1, 1, 1), arange(heads)[:, None]
    first = ((image * pixels + starts.to(integers)) * heads + head)[..., None, None]
    rows = first + around[..., 1, :] * (sides[..., :1] * heads)
    index = rows[..., None] + around[..., :1, :] * heads
    keep = (on_map[..., 1, :, None] & on_map[..., :1, :]).expand_as(index)
    weights = (weights * shares[..., 1, :])[..., None] * shares[..., :1, :]

    # onnxruntime would replace a traced product by -1, which is ambiguous for an empty batch.
    with untraced():
        samples = index.shape[3] * index.shape[4]
    shape = *index.shape[:3], samples, 4
    return weighted_rows(table, index.reshape(shape), weights.reshape(shape), keep.reshape(shape))
