"""Registers DCNv3 and DCNv4 with the CUDA backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.attention import _dcn_launcher
from cvops.backends.common.core.native import launch, working_dtype
from cvops.backends.cuda import backend
from cvops.backends.cuda.attention._fixed_order import needs_fixed_order, value_gradient


def _backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    if not (needs[0] and input.numel() and needs_fixed_order(input, offset.numel() // 2)):
        return _dcn_launcher.backward(grad, input, offset, mask, options, needs)
    grad = grad.contiguous()
    _, *others = _dcn_launcher.backward(grad, input, offset, mask, options, [False, *needs[1:]])
    return [_sorted_input_gradient(grad, input, offset, mask, options), *others]


def _sorted_input_gradient(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    """Sums the input's gradient in a fixed order, by converting the taps to attention's points."""
    offset, mask = _dcn_launcher.geometry(input, offset, mask)
    (batch, height, width, channels), groups = input.shape, options["groups"]
    taps = _dcn_launcher.taps_per_pixel(options) // groups
    size, dtype = (batch, offset.shape[1] * offset.shape[2], groups, 1, taps), working_dtype(input)
    points = input.new_empty((*size, 2), dtype=dtype), input.new_empty(size, dtype=dtype)
    level = input.new_empty((1, 3), dtype=torch.int64)
    launch("dcn_points", input, offset, mask, level, *points, **options)
    shape = batch, height * width, groups, channels // groups
    gradient = value_gradient(grad, shape, level[:, :2], level[:, 2], *points, None, True)
    return gradient.view(input.shape)


def _refuse(input: Tensor, offset: Tensor, groups: int) -> str | None:
    """The kernels index within an image in 32 bits, which sets these limits."""
    (batch, height, width, channels), (_, rows, columns, offsets) = input.shape, offset.shape
    pixels, queries = height * width, rows * columns
    if pixels >= 2**28 or pixels * channels >= 2**32 or queries * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its input or result"
    if (pixels + 1) * groups >= 2**30 or queries * offsets >= 2**30 or batch * queries >= 2**30:
        return "it takes fewer than 2^30 offsets or pixels times groups an image, and result pixels"
    if channels >= 2**18 * groups:
        return "it takes fewer than 2^18 channels a group"
    return None


_dcn_launcher.register(backend, _backward, _refuse)
