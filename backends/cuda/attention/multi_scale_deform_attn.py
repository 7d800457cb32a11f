from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends.common.attention import _launcher
from cvops.backends.common.core.native import launch
from cvops.backends.cuda import backend, module

# Up to this many points, sums always have a fixed order, as gradcheck demands.
_ALWAYS_SORTED = 2**13


def _backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    geometry = shapes, starts, locations, weights
    in_fixed_order = (
        weights.numel() <= _ALWAYS_SORTED
        or value.dtype == torch.float64
        or torch.are_deterministic_algorithms_enabled()
    )
    if not (in_fixed_order and needs[0] and value.numel()):
        return _launcher.backward(grad, value, *geometry, needs)
    grad = grad.contiguous()
    grad_value = _sorted_value_gradient(grad, value, *geometry)
    return [grad_value, *_launcher.backward(grad, value, *geometry, [False, *needs[1:]])[1:]]


def _sorted_value_gradient(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, *geometry: Tensor
) -> Tensor:
    grad_value = value.new_empty(size=value.shape)
    tensors = grad_value, *_launcher.as_points(value, *geometry), grad
    images = launch("ms_deform_attn_images_at_once", value, geometry[1])
    parts = [tensors] if images >= len(value) else zip(*(x.split(images) for x in tensors))
    for target, locations, weights, upstream in parts:
        problem = target, shapes, starts, locations, weights
        keys = target.new_empty(weights.numel(), dtype=torch.int32)
        launch("ms_deform_attn_keys", *problem, keys)
        launch("ms_deform_attn_gather", *problem, upstream, keys.argsort(stable=True))
    return grad_value


def _refuse(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, _: Tensor
) -> str | None:
    """Counts within an image are 32-bit, and the level table is kept in shared memory."""
    _batch, pixels, heads, channels = value.shape
    _batch, queries, _heads, levels, points, _xy = locations.shape
    if pixels >= 2**28 or max(pixels, queries, 2) * heads * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its value or result"
    if (pixels + levels) * heads >= 2**30 or queries * heads * levels * points >= 2**30:
        return "it takes fewer than 2^30 points an image, and as many pixels times heads"
    if levels > (most := module().attention_max_levels) or channels >= 2**18:
        return f"it takes up to {most} levels, and fewer than 2^18 channels a head"
    return None


backend.register("ms_deform_attn", _launcher.forward, _backward, _refuse)
