"""Columns for a chunk of positions at a time, and cuBLAS, which uses tensor cores for 16 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cvops.backends import deform_conv
from cvops.backends.cuda import backend, launch
from cvops.backends.deform_conv import Needs, Problem
from cvops.backends.native import as_aligned, as_geometry, working_dtype
from cvops.registry.tensors import memory_format_of

# Elements of a chunk's columns. The backward pass has more else to hold.
_FORWARD_CHUNK = 2**26
_BACKWARD_CHUNK = 2**25
# From this many positions, an image has a matrix product worth launching.
_WIDE_PRODUCT = 1024
# Up to this many samples, sums always have a fixed order, as gradcheck demands.
_ALWAYS_SORTED = 2**15
# Equal to Tiling::kLanes in deform_conv.cuh.
_LANES = 8
# From torch 2.8, a product of 16-bit matrices can be returned without being rounded.
_UNROUNDED = {"out_dtype": torch.float32} if "dtype" in torch.ops.aten.bmm.overloads() else {}


class Chunk(NamedTuple):
    """What each kernel takes first; see deform_conv.cuh."""

    pixels: Tensor
    offset: Tensor
    mask: Tensor | None
    shape: list[int]
    first_position: int


class _Chunks:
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
        return _channels_last(maps.flatten(2))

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


def _channels_last(planes: Tensor) -> Tensor:
    """(N, C, P) as a contiguous (N, P, C) that starts on a pack."""
    if planes.stride(2) != 1:
        return as_aligned(planes.mT)
    rows = planes.new_empty(planes.shape[0], planes.shape[2], planes.shape[1])
    launch("transpose", planes, None, rows)
    return rows


def _convolve(problem: Problem, output: Tensor) -> None:
    chunks, output = _Chunks(problem, _FORWARD_CHUNK), output.flatten(2)
    bias = None if problem.bias is None else problem.bias.contiguous()
    # Tensor cores want aligned rows, which the result's positions seldom are.
    if chunks.groups == 1 and chunks.band >= _WIDE_PRODUCT and output.dtype == torch.float32:
        multiply = partial(_multiply_in_place, _with_bias_as_a_column(chunks.matrices, bias))
    else:
        multiply = partial(_multiply_and_transpose, bias)
    for images in chunks.blocks():
        pixels = chunks.pixels(images)
        for band in chunks.bands():
            target = chunks.part(output, images, band)
            multiply(chunks, chunks.for_kernels(pixels, images, band), target)


def _with_bias_as_a_column(matrices: Tensor, bias: Tensor | None) -> Tensor:
    """The kernel puts a one and zeros into the spare columns. Eight keep whole sectors."""
    if bias is None:
        return matrices
    return torch.cat([matrices, bias.view(1, -1, 1).expand(-1, -1, 8)], 2)


def _multiply_in_place(matrices: Tensor, chunks: _Chunks, chunk: Chunk, target: Tensor) -> None:
    """A product for each image, which is the result as it is laid out."""
    columns = chunks.new_rows(chunk.offset, matrices.shape[2])
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(matrices.expand(len(columns), -1, -1), columns.mT, out=target)


def _multiply_and_transpose(
    bias: Tensor | None, chunks: _Chunks, chunk: Chunk, target: Tensor
) -> None:
    """A product for each group, over all the chunk's images."""
    columns = chunks.new_rows(chunk.offset, chunks.channels * chunks.taps)
    products = chunks.new_rows(chunk.offset, chunks.outputs)
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(chunks.by_group(columns), chunks.matrices.mT, out=chunks.by_group(products))
    launch("transpose", products, bias, target)


class _Backward:
    def __init__(self, problem: Problem, grad: Tensor, needs: Needs) -> None:
        self.chunks = chunks = _Chunks(problem, _BACKWARD_CHUNK)
        self.grad, self.needs, self.dtype = grad.flatten(2), needs, working_dtype(grad)
        self.fixed_order = (
            chunks.offset.numel() <= _ALWAYS_SORTED * len(problem.stride)
            or grad.dtype == torch.float64
            or torch.are_deterministic_algorithms_enabled()
        )
        self.of_input = self.of_matrices = None
        if needs.input:
            self.of_input = torch.empty_like(
                problem.input, memory_format=memory_format_of(problem.input)
            )
        self.of_geometry = [
            torch.empty_like(planes) if need and planes is not None else None
            for planes, need in ((chunks.offset, needs.offset), (chunks.mask, needs.mask))
        ]
        # Each team of lanes in deform_conv.cuh has a share of a deformable group's channels.
        width = chunks.channels // problem.deform_groups
        packed = math.gcd(width, chunks.channels // chunks.groups) % 4 == 0
        self.shares = math.ceil(
            width / (_LANES * (4 if packed and self.dtype == torch.float32 else 1))
        )

    def add_block(self, images: slice) -> None:
        chunks = self.chunks
        pixels = chunks.pixels(images)
        target = sums = None
        if self.of_input is not None:
            target = (
                self.of_input if chunks.images == chunks.batch else self.of_input[images]
            ).flatten(2)
            in_place = target.stride(1) == 1 and target.dtype == self.dtype
            sums = target.mT.zero_() if in_place else torch.zeros_like(pixels, dtype=self.dtype)
        for band in chunks.bands():
            self._add_chunk(chunks.for_kernels(pixels, images, band), sums, images, band)
        if target is None or sums is None or in_place:
            return
        if target.stride(1) == 1:
            target.mT.copy_(sums)
        else:
            launch("transpose", sums, None, target)

    def _add_chunk(self, chunk: Chunk, sums: Tensor | None, *place: slice) -> None:
        chunks, needs = self.chunks, self.needs
        upstream = chunks.by_group(_channels_last(chunks.part(self.grad, *place)))
        columns = chunks.new_rows(chunk.offset, chunks.channels * chunks.taps)
        by_group = chunks.by_group(columns)
        if needs.input or needs.offset or needs.mask:
            torch.bmm(upstream, chunks.matrices, out=by_group)
        if sums is not None and self.fixed_order:
            self._gather(chunk, columns, sums)
            sums = None
        if sums is not None or needs.offset or needs.mask:
            self._pull_back(chunk, columns, sums, *place)
        elif needs.weight:
            launch("deform_conv_columns", *chunk, columns)
        if needs.weight:
            options = _UNROUNDED if columns.element_size() == 2 else {}
            dtype = options.get("out_dtype", columns.dtype)
            term = torch.empty_like(chunks.matrices, dtype=dtype)  # autocast spares a call with out
            term = torch.bmm(upstream.mT, by_group, **options, out=term)
            self.of_matrices = (
                term.to(self.dtype) if self.of_matrices is None else self.of_matrices.add_(term)
            )

    def _pull_back(self, chunk: Chunk, columns: Tensor, sums: Tensor | None, *place: slice) -> None:
        targets = [None if x is None else self.chunks.part(x, *place) for x in self.of_geometry]
        terms = targets
        if self.shares > 1:
            terms = [
                None if x is None else x.new_empty(self.shares, *x.shape, dtype=self.dtype)
                for x in targets
            ]
        launch(
            "deform_conv_pull_back", *chunk, columns, self.shares, sums, *terms, self.needs.weight
        )
        for target, shares in zip(targets, terms):
            if target is not None and shares is not None and shares is not target:
                target.copy_(shares.sum(0))

    def _gather(self, chunk: Chunk, columns: Tensor, sums: Tensor) -> None:
        """See deform_conv_gather.cu."""
        problem, offset = self.chunks.problem, chunk.offset
        cells = offset.new_empty(offset.numel() // len(problem.stride), dtype=torch.int32)
        launch("deform_conv_find_cells", *chunk, cells)
        cells, samples = cells.sort(stable=True)
        count = (
            len(offset) * problem.deform_groups * math.prod(x + 1 for x in problem.input.shape[2:])
        )
        every_cell = torch.arange(count + 1, dtype=torch.int32, device=cells.device)
        starts = torch.searchsorted(cells, every_cell, out_int32=True)
        launch("deform_conv_gather", *chunk, columns, samples, starts, sums)


def _gradients(problem: Problem, grad: Tensor, needs: Needs) -> list[Tensor | None]:
    backward = _Backward(problem, grad, needs)
    for images in backward.chunks.blocks():
        backward.add_block(images)
    of_weight = backward.of_matrices
    if of_weight is not None:
        outputs, inputs, *kernel = problem.weight.shape
        of_weight = of_weight.view(outputs, *kernel, inputs).movedim(-1, 1)
    of_geometry = [
        None if x is None else x.unflatten(2, grad.shape[2:]) for x in backward.of_geometry
    ]
    return [backward.of_input, *of_geometry, of_weight]


deform_conv.register(backend, _convolve, _gradients)
