"""The backward pass of deformable convolution on CUDA.

For each chunk, with `grad_rows` the output's gradient as a matrix with a row per position:

    grad_columns = grad_rows @ weights                 (cuBLAS)
    grad_input, grad_offset, grad_mask                 (col2im, from grad_columns)
    grad_weight += columns.T @ grad_rows               (cuBLAS)

The col2im kernel overwrites grad_columns with the columns, so one buffer serves both.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Needs, Problem
from cvops.backends.common.core.native import as_dense, launch, working_dtype
from cvops.backends.cuda.convolution._chunks import Chunk, Chunks
from cvops.registry.tensors import in_nearest_format

# The most elements in a chunk's columns. It is half the forward pass's, as more else is held here.
_CHUNK = 2**25
# Up to this many samples, the order is always fixed, because gradcheck requires repeatable results.
_ALWAYS_SORTED = 2**13
# torch.bmm has `out_dtype` from torch 2.8.
_BMM_HAS_OUT_DTYPE = "dtype" in torch.ops.aten.bmm.overloads()


def gradients(problem: Problem, grad: Tensor, needs: Needs) -> list[Tensor | None]:
    backward = _Backward(problem, grad, needs)
    for chunk in backward.chunks:
        backward.add(chunk)
    return [backward.grad_input, backward.grad_offset, backward.grad_mask, backward.grad_weight()]


class _Backward:
    """Holds the gradients and the scratch buffers while the chunks are added one by one."""

    def __init__(self, problem: Problem, grad: Tensor, needs: Needs) -> None:
        self.chunks = chunks = Chunks(problem, _CHUNK)
        input, offset, mask, _ = chunks.operands
        self.grad, self.needs = in_nearest_format(grad), needs
        self.samples = offset.numel() // len(problem.stride)
        self.is_sorted = needs.input and (
            self.samples <= _ALWAYS_SORTED
            or grad.dtype == torch.float64
            or torch.are_deterministic_algorithms_enabled()
        )

        self.grad_input = (
            torch.empty_like(input, memory_format=chunks.layout) if needs.input else None
        )
        self.grad_offset = offset.new_empty(size=offset.shape) if needs.offset else None
        self.grad_mask = mask.new_empty(size=mask.shape) if needs.mask else None
        self.grad_matrices: Tensor | None = None  # It is transposed, and in the columns' order.

        self.sums = chunks.new_pixels(working_dtype(input)) if needs.input else None
        self.pixels = chunks.new_pixels(input.dtype)
        self.weights = chunks.new_weights() if any(needs[:3]) else None

    def add(self, chunk: Chunk) -> None:
        chunks = self.chunks
        grad_rows = self._prepare(chunk)
        columns = chunks.new_matrix(chunk, chunks.depth)
        if self.weights is not None:
            torch.bmm(grad_rows, self.weights, out=columns)
        order = self._sort_by_cell(chunk) if self.is_sorted else (None, None)
        launch(
            "deform_conv_col2im",
            *(*chunks.operands, self.pixels, columns, *order, self.sums),
            *(self.grad_input, self.grad_offset, self.grad_mask),
            leave_columns=self.needs.weight,
            channels_last=chunks.channels_last,
            **chunks.options,
            **chunk,
        )
        if self.needs.weight:
            # The gradient is kept transposed, as cuBLAS then has better kernels for few outputs.
            term = _bmm_in_working_dtype(columns.mT, grad_rows)
            self.grad_matrices = (
                term if self.grad_matrices is None else self.grad_matrices.add_(term)
            )

    def _prepare(self, chunk: Chunk) -> Tensor:
        """Lays out the chunk's operands, and returns its part of grad_output as a matrix."""
        chunks, grad = self.chunks, self.grad
        copy = (
            chunks.new_matrix(chunk, chunks.outputs // chunks.groups)
            if grad.is_contiguous()
            else None
        )
        tensors = chunks.input, chunks.weight, grad, self.grad_input
        launch("deform_conv_prepare", *tensors, self.pixels, self.weights, self.sums, copy, **chunk)
        return chunks.rows_of(grad, chunk) if copy is None else copy

    def _sort_by_cell(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Returns the chunk's samples sorted by cell, and each cell's start. See gather.cuh."""
        chunks = self.chunks
        count = (
            self.samples // (chunks.batch * chunks.positions) * chunk["images"] * chunk["positions"]
        )
        cells = self.grad.new_empty(count, dtype=torch.int32)
        launch("deform_conv_find_cells", *chunks.operands, cells, **chunks.options, **chunk)
        cells, samples = cells.sort(stable=True)
        planes = chunk["images"] * chunks.options["deform_groups"]
        end = planes * math.prod(side + 1 for side in chunks.input.shape[2:])
        every_cell = torch.arange(end + 1, dtype=torch.int32, device=cells.device)
        return samples, torch.searchsorted(cells, every_cell, out_int32=True)

    def grad_weight(self) -> Tensor | None:
        """Returns the accumulated gradient in the weight's own layout and dtype."""
        if self.grad_matrices is None:
            return None
        weight, groups = self.chunks.weight, self.chunks.groups
        outputs, inputs = weight.shape[0] // groups, weight.shape[1]
        result = weight.new_empty(size=weight.shape)
        by_tap = self.grad_matrices.view(groups, -1, inputs, outputs)
        result.view(groups, outputs, inputs, -1).copy_(by_tap.transpose(1, 3))
        return result


def _bmm_in_working_dtype(left: Tensor, right: Tensor) -> Tensor:
    """Returns the product in the working dtype.

    Where torch cannot return float32 from 16-bit operands, the product is rounded to 16 bits first.
    """
    if left.dtype == torch.float16:
        can_widen = not getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
    else:
        can_widen = (
            left.dtype == torch.bfloat16 and torch.cuda.get_device_capability(left.device)[0] >= 8
        )
    if can_widen and _BMM_HAS_OUT_DTYPE:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return as_dense(torch.bmm(left, right), working_dtype(left))
