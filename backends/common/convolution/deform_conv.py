"""Registers the plans of deform_conv.cpp, with the limits beyond which another backend runs."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import planned, register, working_dtype

# The most elements in a chunk's columns on CUDA. It is half the forward pass's, as more else is
# held in the backward pass.
_CHUNK = 2**25
# Up to this many samples, the order is always fixed, because gradcheck requires repeatable results.
_ALWAYS_SORTED = 2**13
# A CPU thread keeps the samples of all taps for a tile of positions, which this limit bounds.
_MAX_TAPS = 2**12

_gradients = planned("deform_conv_gradients")


def _backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *rest: Any,
) -> list[Tensor | None]:
    *window, (*needs, needs_bias) = rest
    gradients = [None] * len(needs)
    if any(needs):
        tensors = grad, input, offset, mask, weight
        gradients = _gradients(*tensors, *window, needs, _CHUNK, _ALWAYS_SORTED)
    if not needs_bias:
        return [*gradients, None]
    return [*gradients, grad.sum((0, *range(2, grad.dim())), dtype=working_dtype(grad))]


def _refuse(*, input: Tensor, offset: Tensor, weight: Tensor, deform_groups: int) -> str | None:
    """The kernels index an image's pixels, positions and channels in 32 bits, elements in 64."""
    (_, channels, *sides), (outputs, _, *kernel) = input.shape, weight.shape
    _, _, *output_sides = offset.shape
    taps, cells = math.prod(kernel), deform_groups * math.prod([side + 1 for side in sides])
    if cells >= 2**30 or math.prod(output_sides) >= 2**30:
        return "it takes fewer than 2^30 positions an image, and as many pixels times deform_groups"
    if taps > _MAX_TAPS or channels >= 2**18 or outputs >= 2**18:
        return f"it takes up to {_MAX_TAPS} taps, and fewer than 2^18 channels"
    if output_sides[-1] * taps * deform_groups >= 2**30:
        return "it takes fewer than 2^30 samples a row of the result"
    return None


register("deform_conv", planned("deform_conv"), _backward, _refuse)
