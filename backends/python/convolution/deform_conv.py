"""Deformable convolution in plain PyTorch: a bilinear im2col, followed by a batched GEMM.

A position is one pixel of the result, and a tap is one element of the kernel. Tensors over samples
have the axes (image, position, tap, deformable group).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cvops.backends.python import backend
from cvops.registry.tensors import can_read
from cvops.registry.torch_internals import is_transforming

# A large call is split into chunks, each with about this many elements of the im2col matrix.
_CHUNK = 2**22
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


class _Neighbour(NamedTuple):
    """One of the two pixels around each sample along an axis."""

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
    column_length = input.shape[1] * filters.shape[2]
    offset, mask = offset.flatten(2), None if mask is None else mask.flatten(2)

    # Symbolic sizes take one chunk, since a loop over chunks would specialise the graph to them.
    if not isinstance(size := images * positions * column_length, int) or size <= _CHUNK:
        result = convolve(_pixel_table(input, geometry, dtype), offset, mask, filters, addend, 0)
        return result.unflatten(2, geometry.output_sides)

    if can_read(input) and not is_transforming():
        # Without checkpointing, autograd would keep the samples of every chunk.
        convolve = partial(checkpoint, convolve, use_reentrant=False, preserve_rng_state=False)
    chunk_positions = max(1, _CHUNK // column_length)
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
    """Returns a row of channels for each (image, pixel, deformable group), then a row of zeros."""
    count = maps.shape[0] * math.prod(geometry.sides) * geometry.deform_groups
    rows = maps.movedim(1, -1).reshape(count, maps.shape[1] // geometry.deform_groups).to(dtype)
    return torch.cat([rows, rows.new_zeros(1, rows.shape[1])])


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
    arange = partial(torch.arange, device=offset.device)
    position = first_position + arange(positions)[:, None, None]
    shifts = offset.to(table.dtype).reshape(images, groups, taps, rank, positions)
    shifts = shifts.permute(3, 0, 4, 2, 1)
    axes = [
        _neighbours(geometry, axis, position, arange(taps)[:, None], shifts[axis])
        for axis in range(rank)
    ]
    in_bounds = torch.stack([low.exists | high.exists for low, high in axes]).all(0)
    factor = in_bounds.to(table.dtype)
    if mask is not None:
        factor = mask.to(table.dtype).reshape(images, groups, taps, positions).permute(0, 3, 2, 1)
        factor = torch.where(in_bounds, factor, 0)

    zero_row, samples = table.shape[0] - 1, table.new_zeros(1)
    for corner in product(*axes):
        pixel, weight, exists = arange(images)[:, None, None, None], factor, in_bounds
        for side, neighbour in zip(geometry.sides, corner):
            pixel = pixel * side + neighbour.pixel
            weight, exists = weight * neighbour.weight, exists & neighbour.exists
        row = torch.where(exists, pixel * groups + arange(groups), zero_row)
        # The gradient of `embedding` sums in a fixed order, unlike that of indexing. On CUDA it
        # writes out of bounds if there are no channels, so that case uses indexing.
        pixels = F.embedding(row, table) if table.shape[1] else table[row]
        samples = torch.addcmul(samples, pixels, weight[..., None])
    return samples


def _neighbours(
    geometry: _Geometry, axis: int, position: Tensor, tap: Tensor, shift: Tensor
) -> tuple[_Neighbour, _Neighbour]:
    """Returns the lower and the upper pixel around each sample along one axis.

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
        + coordinate(tap, geometry.kernel) * geometry.dilation[axis]
        - geometry.padding[axis]
        + whole.long()
    )
    side = geometry.sides[axis]
    inside = is_moderate & (low < side) & ((low >= 0) | ((low == -1) & (fraction > 0)))
    return (
        _Neighbour(low, 1 - fraction, inside & (low >= 0)),
        _Neighbour(low + 1, fraction, inside & (low + 1 < side)),
    )


backend.register("deform_conv", forward)
