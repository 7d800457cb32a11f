"""Registers the plans of plans.cpp, with the limits beyond which another backend takes a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends import cpu, cuda
from cvops.backends.common.core.native import planned, working_dtype
from cvops.backends.python.attention.multi_scale_deform_attn import points

_attention_gradients = planned("ms_deform_attn_gradients")
_dcn_gradients = planned("dcn_gradients")
_aggregation_gradients = planned("deformable_aggregation_gradients")


def _attention_backward(*args: Any) -> Sequence[Tensor | None]:
    *tensors, needs = args
    return _attention_gradients(*tensors, None, needs)


def _fused_backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    offsets: Tensor,
    logits: Tensor,
    references: Tensor,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    """Returns the fused op's gradients.

    The kernels have no gradient for the references. If that is needed, this computes the locations
    in PyTorch, runs the plain op's backward pass, and applies the chain rule.
    """
    shared = grad, value, shapes, starts
    if not needs[3]:
        return *_attention_gradients(*shared, offsets, logits, references, needs[:3]), None
    locations, weights = points(working_dtype(value), shapes, offsets, logits, references)
    grad_value, grad_locations, grad_weights = _attention_backward(
        *shared, locations, weights, [needs[0], True, True]
    )
    assert grad_locations is not None and grad_weights is not None
    grad_references = grad_locations.sum((2, 4))
    if references.shape[3] == 2:
        grad_offsets = grad_locations / shapes.flip(1)[:, None].clamp(min=1)
    else:
        grad_per_point = grad_locations / (2 * offsets.shape[4])
        grad_offsets = grad_per_point * references[:, :, None, :, None, 2:].nan_to_num(0, 0, 0)
        grad_sizes = (grad_per_point * offsets.nan_to_num(0, 0, 0)).sum((2, 4))
        grad_references = torch.cat([grad_references, grad_sizes], 3)
    mean = grad_weights.mul_(weights).sum((3, 4), keepdim=True)
    grad_logits = grad_weights.addcmul_(weights, mean, value=-1)
    return grad_value, grad_offsets, grad_logits, grad_references


def _dcnv4_backward(
    grad: Tensor, input: Tensor, offset_mask: Tensor, *rest: Any
) -> Sequence[Tensor | None]:
    return _dcn_gradients(grad, input, offset_mask, None, *rest)[:2]


def _refuse_levels_on_cpu(value: Tensor, *_: Tensor) -> str | None:
    return "it takes fewer than 2^30 pixels an image" if value.shape[1] >= 2**30 else None


def _refuse_attention_on_cuda(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, *_: Tensor
) -> str | None:
    """The kernels index within an image in 32 bits, and keep the level table in shared memory."""
    _batch, pixels, heads, channels = value.shape
    _batch, queries, _heads, levels, points, _xy = locations.shape
    if pixels >= 2**28 or max(pixels, queries, 2) * heads * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its value or result"
    if (pixels + levels) * heads >= 2**30 or queries * heads * levels * points >= 2**30:
        return "it takes fewer than 2^30 points an image, and as many pixels times heads"
    if levels > (most := cuda.library().constants["attention_max_levels"]) or channels >= 2**18:
        return f"it takes up to {most} levels, and fewer than 2^18 channels a head"
    return None


def _refuse_dcn_on_cpu(input: Tensor, offset: Tensor, *_: Any) -> str | None:
    if input.shape[1] * input.shape[2] >= 2**30 or offset.shape[3] >= 2**30:
        return "it takes fewer than 2^30 pixels an image, and as many offsets a pixel"
    return None


def _refuse_dcn_on_cuda(input: Tensor, offset: Tensor, *rest: Any) -> str | None:
    """The kernels index within an image in 32 bits, which sets these limits."""
    *_, groups, _offset_scale, _remove_center = rest
    (batch, height, width, channels), (_batch, rows, columns, offsets) = input.shape, offset.shape
    pixels, queries = height * width, rows * columns
    if pixels >= 2**28 or pixels * channels >= 2**32 or queries * channels >= 2**32:
        return "it takes fewer than 2^28 pixels an image, and 2^32 elements of its input or result"
    if (pixels + 1) * groups >= 2**30 or queries * offsets >= 2**30 or batch * queries >= 2**30:
        return "it takes fewer than 2^30 offsets or pixels times groups an image, and result pixels"
    if channels >= 2**18 * groups:
        return "it takes fewer than 2^18 channels a group"
    return None


def _refuse_aggregation_on_cuda(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> str | None:
    """The kernels index within an image in 32 bits, and keep the level table in shared memory."""
    batch, pixels, channels = value.shape
    if pixels >= 2**28 or pixels * channels >= 2**32 or channels >= 2**20:
        return "it takes fewer than 2^28 pixels an image, 2^20 channels, and 2^32 of their product"
    _, queries, points, cameras, levels, _ = weights.shape
    counts = 4 * queries * points * cameras * levels, 4 * points * cameras, batch * queries
    if any(count >= 2**31 for count in counts):
        return "it takes fewer than 2^29 samples an image, and 2^31 queries in all"
    if starts.numel() > (most := cuda.library().constants["attention_max_levels"]):
        return f"it takes up to {most} levels over all cameras"
    return None


def _register(op: str, backward: Any, refuse_on_cpu: Any, refuse_on_cuda: Any) -> None:
    cpu.backend.register(op, planned(op), backward, refuse_on_cpu)
    cuda.backend.register(op, planned(op), backward, refuse_on_cuda)


_register("ms_deform_attn", _attention_backward, _refuse_levels_on_cpu, _refuse_attention_on_cuda)
_register("fused_ms_deform_attn", _fused_backward, _refuse_levels_on_cpu, _refuse_attention_on_cuda)
_register("dcnv3", _dcn_gradients, _refuse_dcn_on_cpu, _refuse_dcn_on_cuda)
_register("dcnv4", _dcnv4_backward, _refuse_dcn_on_cpu, _refuse_dcn_on_cuda)
_register(
    "deformable_aggregation",
    _aggregation_gradients,
    _refuse_levels_on_cpu,
    _refuse_aggregation_on_cuda,
)
