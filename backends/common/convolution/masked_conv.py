"""Registers the plans of masked_conv.cpp, with the limits beyond which another backend runs."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import planned, register, working_dtype

_gradients = planned("masked_conv2d_gradients")


def _backward(grad: Tensor, *rest: Any) -> list[Tensor | None]:
    *gradients, rows = _gradients(grad, *rest)
    grad_bias = None if rows is None else rows.sum(0, dtype=working_dtype(rows))[: grad.shape[1]]
    return [*gradients, grad_bias]


def _refuse(*, features: Tensor, mask: Tensor, weight: Tensor) -> str | None:
    (outputs, channels, rows, columns), (images, _, height, width) = weight.shape, features.shape
    if rows * columns > 2**16 or mask.numel() >= 2**31 or images * height * width >= 2**31:
        return "it takes up to 2^16 taps, and fewer than 2^31 pixels"
    return "it takes up to 2^24 channels" if outputs > 2**24 or channels > 2**24 else None


register("masked_conv2d", planned("masked_conv2d"), _backward, _refuse)
