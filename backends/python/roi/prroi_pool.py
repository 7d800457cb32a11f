"""Precise RoI pooling in plain PyTorch.

The bilinear surface is a sum of tent functions, max(0, 1 - |t|) along each axis, one for each
pixel. Its mean over a bin is therefore separable, and takes one matrix product for each axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.roi import _roi
from cvops.registry.tensors import can_read, widened


def _clamp_up_to_one(x: Tensor, low: float) -> Tensor:
    """Clamps to [low, 1] by `where`, as the ONNX optimiser breaks clamps that share an input."""
    return torch.where(x < low, low, torch.where(x > 1, 1, x))


def _half_tent_integral(start: Tensor, end: Tensor) -> Tensor:
    """Integrates the tent's right half, 1 - t for t in [0, 1], from `start` to `end`."""
    start, end = _clamp_up_to_one(start, 0), _clamp_up_to_one(end, 0)
    return (end - start) * (1 - (start + end) / 2)


def _tent_antiderivative(t: Tensor) -> Tensor:
    t = _clamp_up_to_one(t, -1)
    return t - t * t.abs() / 2


def _weights(start: Tensor, step: Tensor, bins: int, size: int) -> Tensor:
    """Returns the mean of each pixel's tent function over each bin, as (K, bins, size)."""
    numbers, pixels = (
        torch.arange(x, device=start.device).to(start.dtype) for x in (bins + 1, size)
    )
    edges = (start + numbers * step)[..., None] - pixels
    low, high = edges[:, :-1], edges[:, 1:]
    # The value comes from the tent's two halves, which avoids cancellation. The gradient comes from
    # the antiderivative, which is smooth.
    exact, smooth = (
        _half_tent_integral(low, high) + _half_tent_integral(-high, -low),
        _tent_antiderivative(high) - _tent_antiderivative(low),
    )
    return (exact.detach() + (smooth - smooth.detach())) / step[..., None]


def forward(features: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    maps, (images, _, height, width), (rows, columns) = (
        widened(features),
        features.shape,
        output_size,
    )
    rois = rois.to(maps.dtype)
    image, corners = _roi.image_of(rois[:, :1].detach(), images), rois[:, 1:] * scale
    is_usable = (corners.abs() <= _roi.MAX_COORDINATE).all(1, keepdim=True) & (image >= 0)
    for i, bins in enumerate((columns, rows)):
        is_usable = is_usable & (
            _roi.divide(corners[:, i + 2, None] - corners[:, i, None], bins) > 0
        )
    x1, y1, x2, y2 = (torch.where(is_usable, corners[:, i, None], i // 2) for i in range(4))
    down = _weights(y1, _roi.divide(y2 - y1, rows), rows, height)
    across = _weights(x1, _roi.divide(x2 - x1, columns), columns, width)
    maps = torch.cat([maps, maps.new_zeros(1, *maps.shape[1:])])

    def pool(image: Tensor, down: Tensor, across: Tensor) -> Tensor:
        return down[:, None] @ maps.index_select(0, image) @ across[:, None].transpose(2, 3)

    sources = torch.where(is_usable, image, images)[:, 0]
    step = max(2**24 // max(maps[0].numel(), 1), 1) if can_read(rois) else None
    parts = (
        [slice(None)]
        if step is None
        else [slice(i, i + step) for i in range(0, max(len(rois), 1), step)]
    )
    pooled = torch.cat([pool(sources[part], down[part], across[part]) for part in parts])
    return (
        torch.where(image[..., None, None] >= 0, pooled, torch.nan).to(features.dtype).contiguous()
    )


backend.register("prroi_pool", forward)
