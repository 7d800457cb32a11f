"""The forward pass of deformable convolution on CUDA, and the op's registration.

It runs im2col for one chunk of positions at a time and multiplies with cuBLAS, which uses tensor
cores for 16-bit dtypes. Float32 layers with few outputs use one implicit GEMM kernel instead.
"""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.convolution._launcher import Problem, register
from cvops.backends.common.core.native import allows_tf32, as_dense, launch
from cvops.backends.cuda import backend, library
from cvops.backends.cuda.convolution._backward import gradients
from cvops.backends.cuda.convolution._chunks import Chunk, Chunks
from cvops.registry.tensors import in_nearest_format

# The most elements in a chunk's im2col matrix.
_CHUNK = 2**26
# From this many positions, a GEMM for each image is large enough to be efficient.
_MIN_POSITIONS_PER_GEMM = 1024
# A bias adds this many columns. It needs only the first, but eight keep the rows in whole sectors.
_BIAS_COLUMNS = 8
# Each block of the implicit GEMM loops over the whole depth, so that kernel needs many positions or
# a small depth.
_POSITIONS_TO_FILL_GPU, _SMALL_DEPTH = 2**15, 320


def _convolve(problem: Problem, output: Tensor) -> None:
    if _prefers_implicit_gemm(problem):
        return _implicit_gemm(problem, output)
    chunks = Chunks(problem, _CHUNK)
    bias = None if problem.bias is None else problem.bias.contiguous()
    # Only float32 writes the output in place: tensor cores need aligned rows, and the output's
    # planes seldom are aligned.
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
    """Returns the chunk's im2col matrix. The first chunk to need `weights` or `pixels` fills it."""
    columns, bias_columns = (
        chunks.new_matrix(chunk, weights.shape[2]),
        weights.shape[2] - chunks.depth,
    )
    tensors = *chunks.operands, bias, pixels, weights, columns
    launch("deform_conv_im2col", *tensors, spare_columns=bias_columns, **chunks.options, **chunk)
    return columns


def _multiply_in_place(
    chunks: Chunks, chunk: Chunk, columns: Tensor, weights: Tensor, _: object, output: Tensor
) -> None:
    """Runs a GEMM per image, straight into the output. The bias columns add the bias."""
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
    """Runs a GEMM per group over all the chunk's images, and transposes it into the output."""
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
        and not allows_tf32(input)
    )


def _implicit_gemm(problem: Problem, output: Tensor) -> None:
    """Runs the whole forward pass in one native call. See implicit_gemm.cuh."""
    input = in_nearest_format(problem.input)
    tensors = problem.offset, problem.mask, problem.weight, problem.bias
    others = (x if x is None else as_dense(x, input.dtype) for x in tensors)
    layout = {"channels_last": not input.is_contiguous()}
    launch("deform_conv_fused", input, *others, output, **layout, **problem.options)


register(backend, _convolve, gradients)
