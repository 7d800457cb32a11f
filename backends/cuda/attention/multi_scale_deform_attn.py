"""Registers multi-scale deformable attention, plain and fused, with the CUDA backend."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from cvops.backends.common.attention import _launcher
from cvops.backends.cuda import backend, library
from cvops.backends.cuda.attention._fixed_order import needs_fixed_order, value_gradient


def _backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
    references: Tensor | None = None,
) -> list[Tensor | None]:
    geometry = shapes, starts, locations, weights
    if not (needs[0] and value.numel() and needs_fixed_order(value, weights.numel())):
        return _launcher.backward(grad, value, *geometry, needs, references)
    grad, points = grad.contiguous(), _launcher.as_points(value, locations, weights, references)
    grad_value = value_gradient(grad, value.shape, shapes, starts, *points, in_pixels=False)
    others = _launcher.backward(grad, value, *geometry, [False, *needs[1:]], references)[1:]
    return [grad_value, *others]


def _refuse(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, *_: Tensor
) -> str | None:
    """The kernels index within an image in 32 bits, and keep the level table in shared memory."""
    _batch, pixels, heads, channels = value.shape
    _batch, queries, _heads, levels, points, _xy = locations.shape
    if pixels >= 2**28 or max(pixels, queries, 2) * heads * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its value or result"
    if (pixels + levels) * heads >= 2**30 or queries * heads * levels * points >= 2**30:
        return "it takes fewer than 2^30 points an image, and as many pixels times heads"
    if levels > (most := library().constants["attention_max_levels"]) or channels >= 2**18:
        return f"it takes up to {most} levels, and fewer than 2^18 channels a head"
    return None


backend.register("ms_deform_attn", _launcher.forward, _backward, _refuse)
backend.register(
    "fused_ms_deform_attn",
    _launcher.forward,
    partial(_launcher.fused_backward, _backward, _backward),
    _refuse,
)
