"""Columns for a chunk of positions at a time, and cuBLAS, which uses tensor cores for 16 bits."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from cvops.backends import deform_conv
from cvops.backends.cuda import backend, launch
from cvops.backends.cuda._conv_backward import gradients
from cvops.backends.cuda._conv_chunks import Chunk, Chunks
from cvops.backends.deform_conv import Problem

# Elements of a chunk's columns.
_CHUNK = 2**26
# From this many positions, an image has a matrix product worth launching.
_WIDE_PRODUCT = 1024


def _convolve(problem: Problem, output: Tensor) -> None:
    chunks, output = Chunks(problem, _CHUNK), output.flatten(2)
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


def _multiply_in_place(matrices: Tensor, chunks: Chunks, chunk: Chunk, target: Tensor) -> None:
    """A product for each image, which is the result as it is laid out."""
    columns = chunks.new_rows(chunk.offset, matrices.shape[2])
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(matrices.expand(len(columns), -1, -1), columns.mT, out=target)


def _multiply_and_transpose(
    bias: Tensor | None, chunks: Chunks, chunk: Chunk, target: Tensor
) -> None:
    """A product for each group, over all the chunk's images."""
    columns = chunks.new_rows(chunk.offset, chunks.channels * chunks.taps)
    products = chunks.new_rows(chunk.offset, chunks.outputs)
    launch("deform_conv_columns", *chunk, columns)
    torch.bmm(chunks.by_group(columns), chunks.matrices.mT, out=chunks.by_group(products))
    launch("transpose", products, bias, target)


deform_conv.register(backend, _convolve, gradients)
