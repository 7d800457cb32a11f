"""Starts the kernels that deformable attention, DCNv3 and DCNv4 share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    block_size,
    ceil_div,
    dtype_refusal,
    launch,
    tile_shape,
)

kernels = LazyKernels("attention._kernels")
_MOST_LEVELS = 2**10


class Layer(NamedTuple):
    """What a kernel is compiled for. The strides are those between queries and between heads."""

    heads: int
    channels: int
    levels: int
    padded_levels: int
    points: int
    location_strides: tuple[int, ...]
    weight_strides: tuple[int, ...]
    reference_columns: int
    tile_rows: int
    tile_channels: int
    is_dcn: bool
    kernel_size: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    remove_center: bool = False


class Problem(NamedTuple):
    """The tensors of a call. All are contiguous, except that DCNv4's points are interleaved."""

    value: Tensor  # (N, S, M, D)
    shapes: Tensor | None
    starts: Tensor | None
    locations: Tensor  # (N, Q, M, L, P, 2)
    weights: Tensor  # (N, Q, M, L, P)
    references: Tensor | None = None
    # DCN has its input's height and width, its result's width and its `offset_scale`, and then the
    # last fields of a `Layer`.
    sides: tuple[int, int, int, float] = (0, 0, 0, 0.0)
    window: Sequence[Any] = ()


def _launch(
    kernel: Any, problem: Problem, results: Sequence[Any], channels_per_thread: int
) -> None:
    value, shapes, starts, locations, weights, references, sides, window = problem
    (batch, pixels, heads, channels), (_, queries, _, levels, points) = value.shape, weights.shape
    rows, block = tile_shape(channels, channels_per_thread)
    layer = Layer(
        *(heads, channels, levels, block_size(levels, _MOST_LEVELS), points),
        *(locations.stride()[1:3], weights.stride()[1:3]),
        *(0 if references is None else references.shape[3], rows, block, bool(window), *window),
    )
    # The backward kernel sums over channels, so one program has them all.
    blocks = ceil_div(channels, block) if len(results) == 1 else 1
    grid = batch * ceil_div(queries, rows) * heads, blocks
    tensors = value, shapes, starts, locations, weights, references, *results
    # A fused multiply-add would round a position otherwise than the other backends do.
    launch(kernel, grid, *tensors, queries, pixels, *sides, layer, enable_fp_fusion=False)


def forward(problem: Problem, shape: Sequence[int]) -> Tensor:
    value, output = problem.value, problem.value.new_empty(shape)
    _launch(kernels.forward, problem, [output], 16 // value.itemsize)
    return output


def backward(
    problem: Problem,
    grad: Tensor,
    needs_value: bool,
    grad_locations: Tensor | None,
    grad_weights: Tensor | None,
    grad_centres: Tensor | None = None,
) -> Tensor | None:
    """Returns the value's gradient, and fills the others, which have their inputs' strides."""
    grad_value = (
        problem.value.new_zeros(problem.value.shape, dtype=torch.float32) if needs_value else None
    )
    results = grad.contiguous(), grad_value, grad_locations, grad_weights, grad_centres
    _launch(kernels.backward, problem, results, 4)
    return grad_value


def refusal(tensors: Sequence[Tensor], pixels: int, channels: int, levels: int = 1) -> str | None:
    """`pixels` is the larger of an image's counts of pixels and of queries."""
    if pixels > 2**30 or channels > 2**22 or levels > _MOST_LEVELS:
        return "it takes up to 2^30 pixels and queries an image, 2^22 channels and 1,024 levels"
    return dtype_refusal(*tensors) or atomics_refusal()
