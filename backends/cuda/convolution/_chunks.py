"""Cuts a deformable convolution into chunks, which bounds the memory of its im2col matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Problem
from cvops.backends.common.core.native import as_aligned, as_geometry
from cvops.registry.tensors import memory_format_of

# A chunk is passed to the kernels as the options of `PartOptions` in chunk.cuh.
Chunk = dict[str, int]


class Chunks:
    """Iterates over chunks of whole images or, if an image is too large, over bands of its rows.

    A chunk's matrices have a row for each output position. `torch.bmm` sees them with the
    convolution's groups as the batch: (groups, rows, columns of a group).
    """

    def __init__(self, problem: Problem, elements: int) -> None:
        input, offset, mask, weight = problem.input, problem.offset, problem.mask, problem.weight
        self.groups = problem.groups
        (self.batch, self.channels, *sides), self.outputs = input.shape, weight.shape[0]
        self.depth = weight.numel() // self.outputs  # the GEMM's K, for one group
        self.pixels, self.positions = math.prod(sides), math.prod(offset.shape[2:])

        self.layout = memory_format_of(input)
        self.channels_last = self.layout is not torch.contiguous_format
        self.input, self.weight = as_aligned(input, self.layout), weight.contiguous()
        geometry = (
            [*as_geometry(input, offset), None]
            if mask is None
            else as_geometry(input, offset, mask)
        )
        # Most kernels take these four tensors first.
        self.operands = self.input, *geometry, self.weight
        self.options = problem.options

        self.images, self.band = self.batch, self.positions
        widest = max(self.groups * self.depth, self.outputs)
        per_image = max(widest * self.positions, self.channels * self.pixels)
        if self.batch * per_image > elements:
            row = offset.shape[-1]
            self.images = _even_part_size(self.batch, elements // per_image)
            self.band = row * _even_part_size(self.positions // row, elements // (widest * row))

    def __iter__(self) -> Iterator[Chunk]:
        for image in range(0, self.batch, self.images):
            for position in range(0, self.positions, self.band):
                yield {
                    "first_image": image,
                    "images": min(self.images, self.batch - image),
                    "first_position": position,
                    "positions": min(self.band, self.positions - position),
                }

    def new_pixels(self, dtype: torch.dtype) -> Tensor | None:
        """Allocates a channels-last copy of a chunk's images, or None if none is needed."""
        if self.channels_last and dtype == self.input.dtype:
            return None
        return self.input.new_empty(self.images * self.pixels * self.channels, dtype=dtype)

    def new_weights(self, spare_columns: int = 0) -> Tensor:
        """Allocates the weights as the GEMM reads them: (groups, outputs of a group, depth)."""
        return self.input.new_empty(
            self.groups, self.outputs // self.groups, self.depth + spare_columns
        )

    def new_matrix(self, chunk: Chunk, width: int) -> Tensor:
        """Allocates a matrix with a row for each position and `width` columns for each group."""
        return self.input.new_empty_strided(*self._by_group(chunk, width))

    def rows_of(self, maps: Tensor, chunk: Chunk) -> Tensor:
        """Views the chunk's part of a channels-last tensor of the output's shape as a matrix."""
        row = chunk["first_image"] * self.positions + chunk["first_position"]
        first = maps.storage_offset() + row * self.outputs
        return maps.as_strided(*self._by_group(chunk, self.outputs // self.groups), first)

    def _by_group(self, chunk: Chunk, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        rows = chunk["images"] * chunk["positions"]
        return (self.groups, rows, width), (width, self.groups * width, 1)


def _even_part_size(count: int, limit: int) -> int:
    """Returns the size of the fewest equal parts of `count` that fit `limit`, and at least 1."""
    return math.ceil(count / math.ceil(count / max(1, limit)))
