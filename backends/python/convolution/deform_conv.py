"""Deformable convolution in plain PyTorch: a bilinear im2col, followed by a batched GEMM.

A position is one pixel of the result, and a tap is one element of the kernel. Tensors over samples
have the axes (image, position, tap, deformable group).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cvops.backends.python import backend
from cvops.backends.python.core._chunks import chunk_size
from cvops.backends.python.core._rows import index_dtype, weighted_rows
from cvops.registry.tensors import can_read
from cvops.registry.torch_internals import is_transforming

# A CPU splits a large call into chunks that each hold about this many numbers.
_CHUNK = 2**22
# Beside its channels, a sample takes about this many numbers for each corner's index and weight.
_NUMBERS_PER_CORNER = 4
# An offset this large is off any map. backends/common/convolution/geometry.h has the same limit.
_MAX_OFFSET = 2**29


class _Geometry(NamedTuple):
    sides: Sequence[int]
    output_sides: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    deform_groups: int


class _Neighbours(NamedTuple):
    """The lower and the upper pixel around each sample along an axis, in a last axis of two."""

    pixel: Tensor
    weight: Tensor
    exists: Tensor


def forward(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    sides = input.shape[2:], offset.shape[2:], weight.shape[2:]
    geometry = _Geometry(*sides, stride, padding, dilation, groups, deform_groups)
    dtype = torch.promote_types(input.dtype, torch.float32)
    filters = weight.flatten(2).to(dtype)
    addend = None if bias is None else bias.to(dtype)
    convolve: Callable[..., Tensor] = partial(_convolve, geometry, input.dtype)
    images, positions = input.shape[0], math.prod(geometry.output_sides)
    per_tap = input.shape[1] + deform_groups * 2 ** len(stride) * _NUMBERS_PER_CORNER
    per_position, chunk = per_tap * filters.shape[2], chunk_size(_CHUNK, input)
    offset, mask = offset.flatten(2), None if mask is None else mask.flatten(2)

    # Symbolic sizes take one chunk, since a loop over chunks would specialise the graph to them.
    if not isinstance(size := images * positions * per_position, int) or size <= chunk:
        result = convolve(_pixel_table(input, geometry, dtype), offset, mask, filters, addend, 0)
        return result.unflatten(2, geometry.output_sides)

    if can_read(input) and not is_transforming():
        # Without checkpointing, autograd would keep the samples of every chunk.
        convolve = partial(checkpoint, convolve, use_reentrant=False, preserve_rng_state=False)
    chunk_positions = max(1, chunk // per_position)
    blocks = []
    for maps, *block in _split_together(
        max(1, chunk_positions // positions), 0, input, offset, mask
    ):
        table = _pixel_table(maps, geometry, dtype)
        chunks = enumerate(_split_together(chunk_positions, 2, *block))
        blocks.append(
            torch.cat(
                [convolve(table, *x, filters, addend, i * chunk_positions) for i, x in chunks], 2
            )
        )
    return torch.cat(blocks).unflatten(2, geometry.output_sides)


def _split_together(length: int, axis: int, first: Tensor, *rest: Tensor | None) -> Any:
    """Splits the tensors alike, and yields a tuple for each piece. None stays None."""
    pieces = first.split(length, axis)
    return zip(
        pieces, *([None] * len(pieces) if x is None else x.split(length, axis) for x in rest)
    )


def _pixel_table(maps: Tensor, geometry: _Geometry, dtype: torch.dtype) -> Tensor:
    """Returns a row of channels for each (image, pixel, deformable group)."""
    count = maps.shape[0] * math.prod(geometry.sides) * geometry.deform_groups
    return maps.movedim(1, -1).reshape(count, maps.shape[1] // geometry.deform_groups).to(dtype)


def _convolve(
    geometry: _Geometry,
    result_dtype: torch.dtype,
    table: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    filters: Tensor,
    bias: Tensor | None,
    first_position: int,
) -> Tensor:
    """Returns (images, O, positions) for consecutive positions from `first_position` on."""
    (images, _, positions), (outputs, inputs, taps) = offset.shape, filters.shape
    groups = geometry.groups
    samples = _sample(geometry, table, offset, mask, first_position)
    columns = samples.reshape(images * positions, taps, groups, inputs).permute(2, 0, 1, 3)
    matrices = filters.reshape(groups, outputs // groups, inputs, taps).permute(0, 3, 2, 1)
    products = torch.bmm(columns.flatten(2), matrices.flatten(1, 2))
    result = products.transpose(0, 1).reshape(images, positions, outputs)
    if bias is not None:
        result = result + bias
    return result.transpose(1, 2).to(result_dtype).clone(memory_format=torch.contiguous_format)


def _sample(
    geometry: _Geometry, table: Tensor, offset: Tensor, mask: Tensor | None, first_position: int
) -> Tensor:
    """Returns the interpolated channels of each sample, multiplied by its mask."""
    images, _, positions = offset.shape
    rank, groups, taps = len(geometry.sides), geometry.deform_groups, math.prod(geometry.kernel)
    # The integers also number the positions, and hold the coordinates of their windows.
    window = zip(geometry.output_sides, geometry.stride, geometry.kernel, geometry.dilation)
    reach = sum(side * stride + kernel * dilation for side, stride, kernel, dilation in window)
    integers = index_dtype(table.shape[0] + math.prod(geometry.output_sides) + reach)
    arange = partial(torch.arange, dtype=integers, device=offset.device)
    position = first_position + arange(positions)[:, None, None]
    shifts = offset.to(table.dtype).reshape(images, groups, taps, rank, positions)
    shifts = shifts.permute(3, 0, 4, 2, 1).contiguous()
    axes, in_bounds = zip(
        *(_neighbours(geometry, i, position, arange(taps)[:, None], shifts[i]) for i in range(rank))
    )
    keep = reduce(torch.logical_and, in_bounds)
    weights = keep.to(table.dtype)
    if mask is not None:
        weights = mask.to(table.dtype).reshape(images, groups, taps, positions).permute(0, 3, 2, 1)
        weights = torch.where(keep, weights, 0)

    # Each axis of the map in turn adds a last axis of two, until each corner has an entry.
    step = math.prod(geometry.sides) * groups
    index = arange(images)[:, None, None, None] * step + arange(groups)
    for axis, neighbours in enumerate(axes):
        step = math.prod(geometry.sides[axis + 1 :]) * groups
        pixel, weight, exists = (x[(..., *[None] * axis, slice(None))] for x in neighbours)
        index = index[..., None] + pixel * step
        weights, keep = weights[..., None] * weight, keep[..., None] & exists
    shape = images, positions, taps, groups, 1, 2**rank
    return weighted_rows(table, index.reshape(shape), weights.reshape(shape), keep.reshape(shape))


def _neighbours(
    geometry: _Geometry, axis: int, position: Tensor, tap: Tensor, shift: Tensor
) -> tuple[_Neighbours, Tensor]:
    """Returns the pixels around each sample along one axis, and whether it touches the map there.

    The offset's fraction is taken before the tap's integer position is added, so that it loses no
    precision on a large map.
    """

    def coordinate(flat_index: Tensor, sides: Sequence[int]) -> Tensor:
        return flat_index // math.prod(sides[axis + 1 :]) % sides[axis]

    is_moderate = shift.detach().abs() < _MAX_OFFSET
    shift = torch.where(is_moderate, shift, 0)
    whole = shift.detach().floor()
    fraction = shift - whole
    low = (
        coordinate(position, geometry.output_sides) * geometry.stride[axis]
        + (coordinate(tap, geometry.kernel) * geometry.dilation[axis] - geometry.padding[axis])
        + whole.to(tap.dtype)
    )
    side = geometry.sides[axis]
    inside = is_moderate & (low < side) & ((low >= 0) | ((low == -1) & (fraction > 0)))
    pixels = low[..., None] + torch.arange(2, dtype=low.dtype, device=low.device)
    weights = torch.stack([1 - fraction, fraction], low.dim())
    return _Neighbours(pixels, weights, (pixels >= 0) & (pixels < side)), inside


backend.register("deform_conv", forward)
