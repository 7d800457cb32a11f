from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.cpu import backend, launch
from cvops.backends.memory import new_output
from cvops.backends.native import as_geometry


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    output = new_output(value, (batch, locations.shape[1], heads * channels))
    inputs = value.contiguous(), shapes, starts, *as_geometry(value, locations, weights)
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
    value = value.contiguous()
    locations, weights = as_geometry(value, locations, weights)
    gradients = [
        new_output(tensor, tensor.shape) if need else None
        for tensor, need in zip((value, locations, weights), needs)
    ]
    inputs = value, shapes, starts, locations, weights
    launch("ms_deform_attn_backward", *inputs, grad.contiguous(), *gradients)
    return gradients


def refuse(value: Tensor, *_: Tensor) -> str | None:
    if value.shape[1] >= 2**30:
        return "it takes fewer than 2^30 pixels an image"
    return None


backend.register("ms_deform_attn", forward, backward, refuse)
