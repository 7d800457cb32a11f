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
        self.problem, self.shape, self.groups = problem, problem.shape, problem.groups
        self.batch, self.channels, *sides = input.shape
        self.outputs, _, *kernel = weight.shape
        self.taps = math.prod(kernel)
        geometry = as_geometry(input, *([offset] if mask is None else [offset, mask]))
        self.offset = geometry[0].flatten(2)
        self.mask = None if mask is None else geometry[1].flatten(2)
        self.images, _, self.positions = self.offset.shape
        self.band = self.positions

        column = max(self.channels * self.taps, self.outputs)
        an_image = max(column * self.positions, self.channels * math.prod(sides))
        if self.batch * an_image > elements:
            row = offset.shape[-1]
            self.images = _evenly(self.batch, elements // an_image)
            self.band = row * _evenly(self.positions // row, elements // (column * row))

    def matrices(self, bias: Tensor | None = None) -> Tensor:
        """(groups, outputs of a group, taps * inputs of a group), in the order of the columns.

        A bias takes the first of eight more columns, which keep whole sectors.
        """
        weight = self.problem.weight
        depth = self.taps * self.channels // self.groups + (0 if bias is None else 8)
        matrices = weight.new_empty(self.groups, self.outputs // self.groups, depth)
        launch("deform_conv_weights", weight.contiguous(), bias, matrices)
        return matrices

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
        images, positions, n = rows.shape
        width = n // self.groups
        return rows.as_strided((self.groups, images * positions, width), (width, n, 1))

    def new_rows(self, offset: Tensor, width: int) -> Tensor:
        images, _, positions = offset.shape
        return self.problem.input.new_empty(images, positions, width)


def _evenly(count: int, most: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`, or 1."""
    return math.ceil(count / math.ceil(count / max(1, most)))


def channels_last(planes: Tensor) -> Tensor:
    """(N, C, P) as a contiguous (N, P, C) that starts on a pack."""
    if planes.stride(2) != 1:
        return as_aligned(planes.mT)
    images, channels, pixels = planes.shape
    rows = planes.new_empty(images, pixels, channels)
    launch("transpose", planes, None, rows)
    return rows
