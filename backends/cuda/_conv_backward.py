"""The gradients of a deformable convolution, a chunk at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.cuda import launch
from cvops.backends.cuda._conv_chunks import Chunk, Chunks, channels_last
from cvops.backends.deform_conv import Needs, Problem
from cvops.backends.native import as_dense, working_dtype
from cvops.registry.tensors import memory_format_of

# Elements of a chunk's columns: half the forward pass's, as there is more else to hold.
_CHUNK = 2**25
# Up to this many samples, sums always have a fixed order, as gradcheck demands.
_ALWAYS_SORTED = 2**13
# Equal to Tiling::kLanes in deform_conv.cuh.
_LANES = 8
# From torch 2.8, a product of 16-bit matrices can be returned without being rounded.
_UNROUNDED = {"out_dtype": torch.float32} if "dtype" in torch.ops.aten.bmm.overloads() else {}


class _Backward:
    def __init__(self, problem: Problem, grad: Tensor, needs: Needs) -> None:
        self.chunks = chunks = Chunks(problem, _CHUNK)
        self.grad, self.needs, self.dtype = grad.flatten(2), needs, working_dtype(grad)
        self.fixed_order = (
            chunks.offset.numel() <= _ALWAYS_SORTED * len(problem.stride)
            or grad.dtype == torch.float64
            or torch.are_deterministic_algorithms_enabled()
        )
        self.matrices = chunks.matrices() if needs.input or needs.offset or needs.mask else None
        self.of_input: Tensor | None = None
        self.of_matrices: Tensor | None = None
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
        upstream = chunks.by_group(channels_last(chunks.part(self.grad, *place)))
        columns = chunks.new_rows(chunk.offset, chunks.channels * chunks.taps)
        by_group = chunks.by_group(columns)
        if self.matrices is not None:
            torch.bmm(upstream, self.matrices, out=by_group)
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
            # Transposed, for which cuBLAS has better kernels if there are few outputs.
            term = columns.new_empty(
                chunks.groups, by_group.shape[2], upstream.shape[2], dtype=dtype
            )
            torch.bmm(by_group.mT, upstream, **options, out=term)  # autocast spares a call with out
            self.of_matrices = (
                as_dense(term, self.dtype)
                if self.of_matrices is None
                else self.of_matrices.add_(term)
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


def gradients(problem: Problem, grad: Tensor, needs: Needs) -> list[Tensor | None]:
    backward = _Backward(problem, grad, needs)
    for images in backward.chunks.blocks():
        backward.add_block(images)
    of_weight = backward.of_matrices
    if of_weight is not None:
        outputs, inputs, *kernel = problem.weight.shape
        by_group = of_weight.view(problem.groups, -1, inputs, outputs // problem.groups)
        of_weight = grad.new_empty(outputs, inputs, *kernel)
        of_weight.view(problem.groups, outputs // problem.groups, inputs, -1).copy_(
            by_group.transpose(1, 3)
        )
    of_geometry = [
        None if x is None else x.unflatten(2, grad.shape[2:]) for x in backward.of_geometry
    ]
    return [backward.of_input, *of_geometry, of_weight]
