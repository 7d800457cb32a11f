"""The launchers of deformable aggregation. README.md describes the kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from cvops.backends import cpu, cuda
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_aligned, as_dense, launch, working_dtype

# In a fixed order, CUDA sorts every corner of every sample. It takes images together up to this
# many corners or pixels, which bounds the scratch memory.
_MOST_SORTED_AT_ONCE = 2**22


def _geometry(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[Tensor, ...]:
    """Returns the tensors as the kernels read them, with a table of K * L levels."""
    dtype = working_dtype(value)
    table = shapes.long().flatten(0, 1), starts.long().flatten()
    return *table, as_dense(locations, dtype), as_dense(weights, dtype)


def _corners_per_image(weights: Tensor) -> int:
    _batch, queries, points, cameras, levels, _groups = weights.shape
    return 4 * queries * points * cameras * levels


def _forward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    output = new_output(value, (value.shape[0], locations.shape[1], value.shape[2]))
    geometry = _geometry(value, shapes, starts, locations, weights)
    launch("aggregation_forward", value.contiguous(), *geometry, output)
    return output


def _value_gradient(
    grad: Tensor, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    grad_value = new_output(grad, value.shape)
    deterministic = torch.are_deterministic_algorithms_enabled()
    parts = [(grad_value, locations, weights, grad)]
    if grad.is_cuda and (deterministic or grad.dtype is torch.float64):
        images = max(_MOST_SORTED_AT_ONCE // max(_corners_per_image(weights), value.shape[1], 1), 1)
        parts = list(zip(*(each.split(images) for each in parts[0])))
    for target, *rest in parts:
        launch(
            "aggregation_value_gradient", target, shapes, starts, *rest, deterministic=deterministic
        )
    return grad_value


def _backward(
    grad: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    geometry = _geometry(value, shapes, starts, locations, weights)
    grad = as_aligned(as_dense(grad, working_dtype(value)))
    point_gradients = [
        new_output(grad, tensor.shape) if need else None
        for tensor, need in zip((locations, weights), needs[1:])
    ]
    if needs[1] or needs[2]:
        launch("aggregation_point_gradients", value.contiguous(), *geometry, grad, *point_gradients)
    return [_value_gradient(grad, value, *geometry) if needs[0] else None, *point_gradients]


def _refuse_on_cpu(value: Tensor, *_: Tensor) -> str | None:
    return "it takes fewer than 2^30 pixels an image" if value.shape[1] >= 2**30 else None


def _refuse_on_cuda(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> str | None:
    """The kernels index within an image in 32 bits, and keep the level table in shared memory."""
    batch, pixels, channels = value.shape
    if pixels >= 2**28 or pixels * channels >= 2**32 or channels >= 2**20:
        return "it takes fewer than 2^28 pixels an image, 2^20 channels, and 2^32 of their product"
    _, queries, points, cameras, _ = locations.shape
    counts = _corners_per_image(weights), 4 * points * cameras, batch * queries
    if any(count >= 2**31 for count in counts):
        return "it takes fewer than 2^29 samples an image, and 2^31 queries in all"
    if starts.numel() > (most := cuda.library().constants["attention_max_levels"]):
        return f"it takes up to {most} levels over all cameras"
    return None


cpu.backend.register("deformable_aggregation", _forward, _backward, _refuse_on_cpu)
cuda.backend.register("deformable_aggregation", _forward, _backward, _refuse_on_cuda)
