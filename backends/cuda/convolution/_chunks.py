"""The pieces in which a deformable convolution is worked, which bound its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Problem
from cvops.backends.common.core.native import as_aligned, as_geometry
from cvops.registry.tensors import memory_format_of

# `PartOptions` in chunk.cuh.
Chunk = dict[str, int]


class Chunks:
    """Cuts the problem into blocks of images, or each image into bands of rows.

    A matrix has a row for each of a chunk's positions. For `torch.bmm` it is seen by group, as
    (groups, rows, columns of a group).
    """

    def __init__(self, problem: Problem, elements: int) -> None:
        input, offset, mask, weight = problem.input, problem.offset, problem.mask, problem.weight
        self.groups = problem.groups
        (self.batch, self.channels, *sides), self.outputs = input.shape, weight.shape[0]
        self.depth = weight.numel() // self.outputs  # the columns of a group
        self.pixels, self.positions = math.prod(sides), math.prod(offset.shape[2:])

        self.layout = memory_format_of(input)
        self.channels_last = self.layout is not torch.contiguous_format
        self.input, self.weight = as_aligned(input, self.layout), weight.contiguous()
        geometry = (
            [*as_geometry(input, offset), None]
            if mask is None
            else as_geometry(input, offset, mask)
        )
        # What most kernels take first.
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
        """Room for a chunk's images with channels last, unless the input is that already."""
        if self.channels_last and dtype == self.input.dtype:
            return None
        return self.input.new_empty(self.images * self.pixels * self.channels, dtype=dtype)

    def new_weights(self, spare_columns: int = 0) -> Tensor:
        """Room for the weights in the order of the columns, as (groups, outputs, depth)."""
        return self.input.new_empty(
            self.groups, self.outputs // self.groups, self.depth + spare_columns
        )

    def new_matrix(self, chunk: Chunk, width: int) -> Tensor:
        """With `width` columns a group."""
        return self.input.new_empty_strided(*self._by_group(chunk, width))

    def rows_of(self, maps: Tensor, chunk: Chunk) -> Tensor:
        """The matrix within a channels-last tensor of the result's shape."""
        row = chunk["first_image"] * self.positions + chunk["first_position"]
        first = maps.storage_offset() + row * self.outputs
        return maps.as_strided(*self._by_group(chunk, self.outputs // self.groups), first)

    def _by_group(self, chunk: Chunk, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        rows = chunk["images"] * chunk["positions"]
        return (self.groups, rows, width), (width, self.groups * width, 1)


def _even_part_size(count: int, limit: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`, or 1."""
    return math.ceil(count / math.ceil(count / max(1, limit)))
