"""The pieces in which a deformable convolution is worked, which bound its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from cvops.backends.cuda import launch
from cvops.backends.deform_conv import Problem
from cvops.backends.native import as_aligned, as_geometry


class Chunk(NamedTuple):
    """What each kernel takes first; see deform_conv.cuh."""

    pixels: Tensor
    offset: Tensor
    mask: Tensor | None
    shape: list[int]
    first_position: int


class Chunks:
    """Cuts the problem into blocks of images, or each image into bands of rows."""

    def __init__(self, problem: Problem, elements: int) -> None:
        input, offset, mask, weight = problem[:4]
        self.problem, self.shape = problem, problem.shape
        self.batch, self.channels = input.shape[:2]
        self.outputs, self.taps = weight.shape[0], weight.shape[2:].numel()
        self.positions, self.groups = offset.shape[2:].numel(), problem.groups
        geometry = as_geometry(input, *([offset] if mask is None else [offset, mask]))
        self.offset = geometry[0].flatten(2)
        self.mask = None if mask is None else geometry[1].flatten(2)
        # (groups, outputs of a group, taps * inputs of a group), in the order of the columns
        self.matrices = (
            weight.movedim(1, -1).contiguous().view(self.groups, self.outputs // self.groups, -1)
        )

        column, row_length = max(self.channels * self.taps, self.outputs), offset.shape[-1]
        an_image = max(column * self.positions, input.numel() // self.batch)
        self.images = _evenly(self.batch, elements // an_image)
        self.band = row_length * _evenly(
            self.positions // row_length, elements // (column * row_length)
        )

    def blocks(self) -> Iterator[slice]:
        return (slice(i, i + self.images) for i in range(0, self.batch, self.images))

    def bands(self) -> Iterator[slice]:
        return (slice(i, i + self.band) for i in range(0, self.positions, self.band))

    def part(self, planes: Tensor, images: slice, band: slice) -> Tensor:
        """Of (N, any, positions). Indexing costs microseconds, so it is spared where it can be."""
        if self.images < self.batch:
            planes = planes[images]
        return planes if self.band == self.positions else planes[..., band]

    def pixels(self, images: slice) -> Tensor:
        maps = self.problem.input if self.images == self.batch else self.problem.input[images]
        return channels_last(maps.flatten(2))

    def for_kernels(self, pixels: Tensor, images: slice, band: slice) -> Chunk:
        mask = None if self.mask is None else self.part(self.mask, images, band)
        return Chunk(pixels, self.part(self.offset, images, band), mask, self.shape, band.start)

    def by_group(self, rows: Tensor) -> Tensor:
        """(images, positions, n) as (groups, images * positions, n / groups)."""
        width = rows.shape[2] // self.groups
        return rows.as_strided(
            (self.groups, rows.shape[0] * rows.shape[1], width), (width, rows.shape[2], 1)
        )

    def new_rows(self, offset: Tensor, width: int) -> Tensor:
        return self.matrices.new_empty(offset.shape[0], offset.shape[2], width)


def _evenly(count: int, most: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`, or 1."""
    return math.ceil(count / math.ceil(count / max(1, most)))


def channels_last(planes: Tensor) -> Tensor:
    """(N, C, P) as a contiguous (N, P, C) that starts on a pack."""
    if planes.stride(2) != 1:
        return as_aligned(planes.mT)
    rows = planes.new_empty(planes.shape[0], planes.shape[2], planes.shape[1])
    launch("transpose", planes, None, rows)
    return rows
