"""Columns for a chunk of positions at a time, and cuBLAS, which uses tensor cores for 16 bits."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends import deform_conv
from cvops.backends.cuda import backend, launch
from cvops.backends.cuda._conv_backward import gradients
from cvops.backends.cuda._conv_chunks import Chunk, Chunks
from cvops.backends.deform_conv import Problem
from cvops.backends.native import as_dense

# Elements of a chunk's columns.
_CHUNK = 2**26
# From this many positions, an image has a matrix product worth launching.
_WIDE_PRODUCT = 1024
# Equal to kOutputs and kOctet in deform_conv_fused.cu.
_FUSED_OUTPUTS, _OCTET = 64, 8
# That kernel's blocks each walk the whole depth, so it needs many positions or little depth.
_FILLS_THE_GPU, _SHALLOW = 2**15, 320


def _convolve(problem: Problem, output: Tensor) -> None:
    (_fused if _is_better_fused(problem) else _by_columns)(problem, output)


def _is_better_fused(problem: Problem) -> bool:
    input, weight = problem.input, problem.weight
    if weight.shape[0] > _FUSED_OUTPUTS:
        return False
    positions, depth = input.shape[0] * problem.offset.shape[2:].numel(), weight.shape[1:].numel()
    return (
        (input.dtype, input.dim(), problem.groups) == (torch.float32, 4, 1)
        and input.shape[1] // problem.deform_groups % _OCTET == 0
        and (positions >= _FILLS_THE_GPU or depth <= _SHALLOW)
        and depth < 2**26
        and not torch.backends.cuda.matmul.allow_tf32
    )


def _fused(problem: Problem, output: Tensor) -> None:
    """See deform_conv_fused.cu."""
    input, weight = problem.input, problem.weight
    offset, mask, bias = (
        x if x is None else as_dense(x, input.dtype)
        for x in (problem.offset, problem.mask, problem.bias)
    )
    by_step = weight.flatten(2).unflatten(1, (-1, _OCTET)).permute(1, 3, 2, 0)
    by_step = F.pad(by_step, (0, _FUSED_OUTPUTS - weight.shape[0])).contiguous()
    operands = input.flatten(2), offset, mask, by_step, bias
    launch("deform_conv_fused", *operands, problem.shape, input.new_empty(input.numel()), output)


def _by_columns(problem: Problem, output: Tensor) -> None:
    chunks, output = Chunks(problem, _CHUNK), output.flatten(2)
    bias = None if problem.bias is None else problem.bias.contiguous()
    # Tensor cores want aligned rows, which the result's positions seldom are.
    if chunks.groups == 1 and chunks.band >= _WIDE_PRODUCT and output.dtype == torch.float32:
        multiply = partial(_multiply_in_place, chunks.matrices(bias))
    else:
        multiply = partial(_multiply_and_transpose, chunks.matrices(), bias)
    for images in chunks.blocks():
        pixels = chunks.pixels(images)
        for band in chunks.bands():
            target = chunks.part(output, images, band)
            multiply(chunks, chunks.for_kernels(pixels, images, band), target)


def _multiply_in_place(matrices: Tensor, chunks: Chunks, chunk: Chunk, target: Tensor) -> None:
    """A product for each image, which is the result as laid out. Spare columns add the bias."""
    columns = chunks.new_rows(chunk.offset, matrices.shape[2])
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(matrices.expand(columns.shape[0], -1, -1), columns.mT, out=target)


def _multiply_and_transpose(
    matrices: Tensor, bias: Tensor | None, chunks: Chunks, chunk: Chunk, target: Tensor
) -> None:
    """A product for each group, over all the chunk's images."""
    columns = chunks.new_rows(chunk.offset, chunks.channels * chunks.taps)
    products = chunks.new_rows(chunk.offset, chunks.outputs)
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(chunks.by_group(columns), matrices.mT, out=chunks.by_group(products))
    launch("transpose", products, bias, target)


deform_conv.register(backend, _convolve, gradients)
