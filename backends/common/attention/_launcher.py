"""What the native backends' deformable attention shares."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_geometry, launch


def as_points(value: Tensor, locations: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A location is read in one load."""
    locations, weights = as_geometry(value, locations, weights)
    return locations.clone() if locations.data_ptr() % 8 else locations, weights


def forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    batch, _, heads, channels = value.shape
    output = new_output(value, (batch, locations.shape[1], heads * channels))
    locations, weights = as_points(value, locations, weights)
    launch("ms_deform_attn_forward", value.contiguous(), shapes, starts, locations, weights, output)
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
    if needs[1] or needs[2]:  # or it is not read
        value = value.contiguous()
    locations, weights = as_points(value, locations, weights)
    gradients = [
        new_output(tensor, tensor.shape) if need else None
        for tensor, need in zip((value, locations, weights), needs)
    ]
    inputs = value, shapes, starts, locations, weights
    launch("ms_deform_attn_backward", *inputs, grad.contiguous(), *gradients)
    return gradients
