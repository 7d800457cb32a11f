"""Columns for a chunk of positions at a time, and cuBLAS, which uses tensor cores for 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Problem, register
from cvops.backends.common.core.native import as_dense, launch
from cvops.backends.cuda import backend, library
from cvops.backends.cuda.convolution._backward import gradients
from cvops.backends.cuda.convolution._chunks import Chunk, Chunks
from cvops.registry.tensors import in_nearest_format

# Elements of a chunk's columns.
_CHUNK = 2**26
# From this many positions, an image has a matrix product worth launching.
_MIN_POSITIONS_PER_GEMM = 1024
# A bias takes the first of so many more columns, which keep whole sectors.
_BIAS_COLUMNS = 8
# The fused kernel's blocks each walk the whole depth, so it needs many positions or little depth.
_POSITIONS_TO_FILL_GPU, _SMALL_DEPTH = 2**15, 320


def _convolve(problem: Problem, output: Tensor) -> None:
    if _prefers_implicit_gemm(problem):
        return _implicit_gemm(problem, output)
    chunks = Chunks(problem, _CHUNK)
    bias = None if problem.bias is None else problem.bias.contiguous()
    # Tensor cores want aligned rows, which the result's positions seldom are.
    in_place = (
        chunks.groups == 1
        and chunks.band >= _MIN_POSITIONS_PER_GEMM
        and output.dtype == torch.float32
    )
    weights = chunks.new_weights(_BIAS_COLUMNS if in_place and bias is not None else 0)
    pixels = chunks.new_pixels(output.dtype)
    multiply = _multiply_in_place if in_place else _multiply_and_transpose
    for chunk in chunks:
        multiply(
            chunks, chunk, _im2col(chunks, chunk, bias, pixels, weights), weights, bias, output
        )


def _im2col(
    chunks: Chunks, chunk: Chunk, bias: Tensor | None, pixels: Tensor | None, weights: Tensor
) -> Tensor:
    """Also fills the weights and the pixels, when it comes to the first chunk that needs them."""
    columns, bias_columns = (
        chunks.new_matrix(chunk, weights.shape[2]),
        weights.shape[2] - chunks.depth,
    )
    tensors = *chunks.operands, bias, pixels, weights, columns
    launch("deform_conv_sample", *tensors, spare_columns=bias_columns, **chunks.options, **chunk)
    return columns


def _multiply_in_place(
    chunks: Chunks, chunk: Chunk, columns: Tensor, weights: Tensor, _: object, output: Tensor
) -> None:
    """A product for each image, which is the result as laid out. Spare columns add the bias."""
    images, positions = chunk["images"], chunk["positions"]
    target = output.flatten(2).narrow(0, chunk["first_image"], images)
    target = target.narrow(2, chunk["first_position"], positions)
    torch.bmm(weights.expand(images, -1, -1), columns.view(images, positions, -1).mT, out=target)


def _multiply_and_transpose(
    chunks: Chunks,
    chunk: Chunk,
    columns: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    output: Tensor,
) -> None:
    """A product for each group, over all the chunk's images."""
    products = chunks.new_matrix(chunk, weights.shape[1])
    torch.bmm(columns, weights.mT, out=products)
    launch("deform_conv_write", products, bias, output, **chunk)


def _prefers_implicit_gemm(problem: Problem) -> bool:
    input, weight, limits = problem.input, problem.weight, library().constants
    if input.dtype != torch.float32 or weight.shape[0] > limits["fused_conv_outputs"]:
        return False
    positions, depth = input.shape[0] * problem.offset.shape[2:].numel(), weight.shape[1:].numel()
    return (
        (input.dim(), problem.groups) == (4, 1)
        and input.shape[1] // problem.deform_groups % limits["fused_conv_channels"] == 0
        and (positions >= _POSITIONS_TO_FILL_GPU or depth <= _SMALL_DEPTH)
        and depth < 2**26
        and not _allows_tf32()
    )


def _allows_tf32() -> bool:
    """From torch 2.9, reading the older switch raises once the newer one has been set."""
    settings = torch.backends.cuda.matmul
    precision = getattr(settings, "fp32_precision", None)
    return settings.allow_tf32 if precision is None else precision == "tf32"


def _implicit_gemm(problem: Problem, output: Tensor) -> None:
    """See fused.cuh."""
    input = in_nearest_format(problem.input)
    tensors = problem.offset, problem.mask, problem.weight, problem.bias
    others = (x if x is None else as_dense(x, input.dtype) for x in tensors)
    layout = {"channels_last": not input.is_contiguous()}
    launch("deform_conv_fused", input, *others, output, **layout, **problem.options)


register(backend, _convolve, gradients)
