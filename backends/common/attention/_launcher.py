"""The launchers of multi-scale deformable attention that both native backends share.

The fused op passes `references`. Its `locations` are then offsets from those, and on CUDA its
`weights` are logits, whose softmax the kernels take.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_aligned,
    as_dense,
    as_geometry,
    launch,
    working_dtype,
)
from cvops.backends.python.attention.multi_scale_deform_attn import points

Gradients = list[Tensor | None]


def as_points(
    value: Tensor, locations: Tensor, weights: Tensor, references: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the tensors contiguous, and aligned so that a kernel can load (x, y) at once."""
    locations, weights = as_geometry(value, locations, weights)
    if references is not None:
        references = as_aligned(as_dense(references, working_dtype(value)))
    return locations.clone() if locations.data_ptr() % 8 else locations, weights, references


def forward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    references: Tensor | None = None,
) -> Tensor:
    batch, _, heads, channels = value.shape
    output = new_output(value, (batch, locations.shape[1], heads * channels))
    geometry = as_points(value, locations, weights, references)
    launch("ms_deform_attn_forward", value.contiguous(), shapes, starts, *geometry, output)
    return output


def backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
    references: Tensor | None = None,
) -> Gradients:
    if needs[1] or needs[2]:  # Only the locations' and weights' gradients read the values.
        value = value.contiguous()
    locations, weights, references = as_points(value, locations, weights, references)
    gradients = [
        new_output(tensor, tensor.shape) if need else None
        for tensor, need in zip((value, locations, weights), needs)
    ]
    inputs = value, shapes, starts, locations, weights, references
    launch("ms_deform_attn_backward", *inputs, grad.contiguous(), *gradients)
    return gradients


def fused_backward(
    plain: Callable[..., Any],
    fused: Callable[..., Gradients],
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
    needs: Sequence[bool],
) -> Gradients:
    """Returns the fused op's gradients. `plain` and `fused` are the two ops' backward launchers.

    The kernels have no gradient for the references. If that is needed, this computes the locations
    in PyTorch, runs the plain op's backward pass, and applies the chain rule.
    """
    if not needs[3]:
        return [*fused(grad, value, shapes, starts, offsets, logits, needs[:3], references), None]
    locations, weights = points(working_dtype(value), shapes, offsets, logits, references)
    wanted = [needs[0], True, True]
    grad_value, grad_locations, grad_weights = plain(
        grad, value, shapes, starts, locations, weights, wanted
    )
    grad_references = grad_locations.sum((2, 4))
    if references.shape[3] == 2:
        grad_offsets = grad_locations / shapes.flip(1)[:, None].clamp(min=1)
    else:
        grad_per_point = grad_locations / (2 * offsets.shape[4])
        grad_offsets = grad_per_point * references[:, :, None, :, None, 2:].nan_to_num(0, 0, 0)
        grad_sizes = (grad_per_point * offsets.nan_to_num(0, 0, 0)).sum((2, 4))
        grad_references = torch.cat([grad_references, grad_sizes], 3)
    return [grad_value, grad_offsets, softmax_backward(grad_weights, weights), grad_references]


def softmax_backward(grad_weights: Tensor, weights: Tensor) -> Tensor:
    """Turns the gradient of a softmax's output into that of its logits, in place."""
    total = grad_weights.mul_(weights).sum((3, 4), keepdim=True)
    return grad_weights.addcmul_(weights, total, value=-1)
