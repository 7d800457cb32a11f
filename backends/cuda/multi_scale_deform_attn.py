from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.cuda import backend, launch
from cvops.backends.native import as_aligned, as_geometry, working_dtype

# Images are binned together up to this many points and pixels, which bounds the scratch memory.
_BINNED_AT_ONCE = 2**22
# Up to this many points, sums always have a fixed order, as gradcheck demands.
_ALWAYS_SORTED = 2**13
# From this many points a pixel, scattering beats binning them all.
_DENSE = 2
# Up to this many points a level and head, a block can afford to look at all of them.
_FEW_A_LEVEL = 2**14
# Equal to kMaxLevels in attention.cuh.
_MAX_LEVELS = 512


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    output = value.new_empty(batch, locations.shape[1], heads * channels)
    locations, weights = as_geometry(value, locations, weights)
    inputs = value.contiguous(), shapes, starts, as_aligned(locations), weights
    launch("ms_deform_attn_forward", *inputs, output)
    return output


def backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    grad = grad.contiguous()
    geometry = shapes, starts, *as_geometry(value, locations, weights)
    # First, so that its scratch is free again before the other gradients are allocated.
    grad_value = _value_gradient(grad, value, *geometry) if needs[0] else None
    others = [torch.empty_like(x) if need else None for x, need in zip(geometry[2:], needs[1:])]
    if needs[1] or needs[2]:
        launch("ms_deform_attn_point_gradients", value.contiguous(), *geometry, grad, *others)
    return [grad_value, *others]


def _value_gradient(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    if value.numel() == 0:
        return value.new_empty(value.shape)
    batch, pixels, heads, _ = value.shape
    fixed_order = (
        weights.numel() <= _ALWAYS_SORTED
        or value.dtype == torch.float64
        or torch.are_deterministic_algorithms_enabled()
    )
    if not fixed_order and weights.numel() >= _DENSE * batch * pixels * heads:
        sums = value.new_zeros(value.shape, dtype=torch.float32)
        launch("ms_deform_attn_scatter", sums, shapes, starts, locations, weights, grad)
        return sums.to(value.dtype)
    grad_value = value.new_empty(value.shape)
    images = max(
        1, _BINNED_AT_ONCE // max(weights.numel() // batch, (pixels + len(starts)) * heads)
    )
    tensors = grad_value, locations, weights, grad
    for part in [tensors] if images >= batch else zip(*(x.split(images) for x in tensors)):
        _bin_and_gather(shapes, starts, fixed_order, *part)
    return grad_value


def _bin_and_gather(shapes: Tensor, starts: Tensor, fixed_order: bool, *tensors: Tensor) -> None:
    """See multi_scale_deform_attn_bins.cu and multi_scale_deform_attn_gather.cu."""
    grad_value, locations, weights, grad = tensors
    problem = grad_value, shapes, starts, locations
    (batch, queries, heads, levels, points), pixels = weights.shape, grad_value.shape[1]
    bins = grad.new_empty(batch * heads * (pixels + levels), dtype=torch.int32)
    records = grad.new_empty(weights.numel(), 4, dtype=working_dtype(grad))
    if fixed_order or queries * points > _FEW_A_LEVEL:
        keys = bins.new_empty(weights.numel()) if fixed_order else None
        launch("ms_deform_attn_count_points", *problem, weights, bins.zero_(), keys)
        order = None if keys is None else keys.argsort(stable=True)
        launch("ms_deform_attn_place_points", *problem, weights, order, bins.cumsum_(0), records)
    else:
        launch("ms_deform_attn_sort_few", *problem, weights, bins, records)
    launch("ms_deform_attn_gather", *problem, grad, bins, records)


def refuse(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, _: Tensor
) -> str | None:
    """Counts within an image are 32-bit, and the level table is kept in shared memory."""
    _batch, pixels, heads, channels = value.shape
    _batch, queries, _heads, levels, points, _xy = locations.shape
    if pixels >= 2**28 or max(pixels, queries, 2) * heads * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its value or result"
    if (pixels + levels) * heads >= 2**30 or queries * heads * levels * points >= 2**30:
        return "it takes fewer than 2^30 points an image, and as many pixels times heads"
    if levels > _MAX_LEVELS or channels >= 2**18:
        return f"it takes up to {_MAX_LEVELS} levels, and fewer than 2^18 channels a head"
    return None


backend.register("ms_deform_attn", forward, backward, refuse)
