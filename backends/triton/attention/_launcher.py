"""Starts the kernels that deformable attention, DCNv3 and DCNv4 share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    block_size,
    ceil_div,
    dtype_refusal,
    launch,
    tile_shape,
    zeros_for_atomics,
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
    """The contiguous tensors of a call, and its sizes."""

    value: Tensor  # (N, S, M, D)
    shapes: Tensor | None
    starts: Tensor | None
    locations: Tensor
    weights: Tensor
    references: Tensor | None
    queries: int
    levels: int
    points: int
    # DCNv4 has a row of this length for each query, with each head's locations and then weights.
    packed_length: int = 0
    # DCN has its input's height and width, its result's width and its `offset_scale`.
    sides: tuple[int, int, int, float] = (0, 0, 0, 0.0)
    window: Sequence[Any] = ()  # These are the last fields of a DCN's `Layer`.


def _launch(kernel: Any, problem: Problem, results: Sequence[Any], is_forward: bool) -> None:
    (batch, pixels, heads, channels), references = problem.value.shape, problem.references
    queries, levels, points = problem.queries, problem.levels, problem.points
    per_head = levels * points
    strides = (2 * heads * per_head, 2 * per_head), (heads * per_head, per_head)
    if problem.packed_length:
        strides = (problem.packed_length, 3 * points), (problem.packed_length, 3 * points)
    rows, block = tile_shape(channels, problem.value, has_atomics=not is_forward)
    sizes = heads, channels, levels, block_size(levels, _MOST_LEVELS), points
    reference_columns, window = 0 if references is None else references.shape[3], problem.window
    layer = Layer(*(*sizes, *strides, reference_columns, rows, block, bool(window)), *window)
    # The backward kernel sums over channels, so one program has them all.
    grid = batch * ceil_div(queries, rows) * heads, ceil_div(channels, block) if is_forward else 1
    tensors = problem.value, problem.shapes, problem.starts, problem.locations, problem.weights
    args = *tensors, references, *results, queries, pixels, *problem.sides, layer
    # A fused multiply-add would round a position otherwise than the other backends do.
    launch(kernel, grid, *args, enable_fp_fusion=False)


def forward(problem: Problem, shape: Sequence[int]) -> Tensor:
    output = problem.value.new_empty(shape)
    _launch(kernels.forward, problem, [output], is_forward=True)
    return output


def backward(
    problem: Problem,
    grad: Tensor,
    needs_value: bool,
    grad_locations: Tensor | None,
    grad_weights: Tensor | None,
    grad_centres: Tensor | None = None,
) -> Tensor | None:
    """Returns the value's gradient, and fills the others, which are laid out as their inputs."""
    grad_value = zeros_for_atomics(problem.value) if needs_value else None
    results = grad.contiguous(), grad_value, grad_locations, grad_weights, grad_centres
    _launch(kernels.backward, problem, results, is_forward=False)
    return grad_value


def refusal(tensors: Sequence[Tensor], pixels: Any, channels: int, levels: int = 1) -> str | None:
    """`pixels` is the larger of an image's counts of pixels and of queries."""
    if pixels > 2**30 or channels > 2**22 or levels > _MOST_LEVELS:
        return "it takes up to 2^30 pixels and queries an image, 2^22 channels and 1,024 levels"
    return dtype_refusal(*tensors) or atomics_refusal()
