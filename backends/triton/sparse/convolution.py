"""Launchers of sparse convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.python.sparse.moving import as_matrices
from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    block_size,
    ceil_div,
    dot_precision,
    dtype_refusal,
    launch,
    zeros_for_atomics,
)
from cvops.backends.triton.sparse.rulebook import reverse_rulebook, sort_by_tap_mask

kernels = LazyKernels("sparse._convolution_kernels")

# The gradient of the weights is split among about this many programs, or more if it has more tiles.
_PROGRAMS = 4096
# For each element size, these are a tile's rows, its greatest depth and width, and the stages of
# Triton's pipeline. A row's index is loaded before the row, and each takes half of the stages.
_TILES = {2: (128, 32, 128, 5), 4: (64, 16, 64, 3)}


class _Epilogue(NamedTuple):
    """What the kernel does to the sums before it stores them."""

    is_stale: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 0.0
    residual: Tensor | None = None
    negative_slope: float = 1.0


def _contiguous(argument: Any) -> Any:
    return argument.contiguous() if isinstance(argument, Tensor) else argument


def _multiply(
    features: Tensor,
    matrices: Tensor,
    table: Tensor,
    order: Tensor | None,
    epilogue: _Epilogue,
    is_mirrored: bool = False,
    duplicates: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:
    (taps, inputs, outputs), rows = matrices.shape, len(table)
    matrices = matrices.to(features.dtype, memory_format=torch.contiguous_format)
    output = features.new_empty(rows, outputs)
    block_rows, depth, width, stages = _TILES[features.itemsize]
    block_outputs = block_size(outputs, width, 16)
    launch(
        kernels.convolve,
        (ceil_div(rows, block_rows) * ceil_div(outputs, block_outputs),),
        # Whether there is an order depends on the number of rows, so it must not cause a compile.
        *map(_contiguous, (features, matrices, table, table if order is None else order, output)),
        *(rows, len(features), taps, inputs, outputs, int(order is not None), int(is_mirrored)),
        *duplicates,
        *map(_contiguous, epilogue),
        ALIGN=math.gcd(inputs, outputs, 16),
        PRECISION=dot_precision(features),
        BLOCK_ROWS=block_rows,
        BLOCK_INPUTS=block_size(inputs, depth, 16),
        BLOCK_OUTPUTS=block_outputs,
        num_stages=stages,
    )
    return output


def _convolve(
    *,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
    outputs_first: bool = False,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    negative_slope: float = 1.0,
) -> Tensor:
    is_stale = None
    if indices is not None and expected_indices is not None:
        is_stale = (indices != expected_indices).any()
    norm = mean, variance, norm_weight, norm_bias, eps
    epilogue = _Epilogue(is_stale, bias, *norm, residual, negative_slope)
    return _multiply(features, as_matrices(weight, outputs_first), table, order, epilogue)


def _site_sums(grad: Tensor, owners: Tensor, mark: Tensor) -> Tensor:
    """Returns rows in which each owner has the sum over its site, if any site has several rows."""
    sums = torch.empty_like(grad, dtype=torch.float32)
    rounded = sums if grad.dtype is torch.float32 else torch.empty_like(grad)
    for phase in range(2 if rounded is sums else 3):
        arguments = grad, owners, mark, sums, rounded, *grad.shape, phase
        launch(
            kernels.sum_by_site, (min(ceil_div(grad.numel(), 512), 1024),), *arguments, BLOCK=512
        )
    return rounded


def _list_pairs(table: Tensor, sources: int, owners: Tensor | None) -> tuple[Tensor, Tensor]:
    (rows, taps), block_taps = table.shape, block_size(table.shape[1], 32)
    pairs, counts = table.new_empty(taps, 2, rows), table.new_zeros(taps + 1)
    launch(
        kernels.list_pairs,
        (ceil_div(rows, 2048 // block_taps), ceil_div(taps, block_taps)),
        *(table, owners, pairs, counts, rows, sources, taps),
        BLOCK_ROWS=2048 // block_taps,
        BLOCK_TAPS=block_taps,
    )
    return pairs, counts


def _weight_gradient(
    grad: Tensor, features: Tensor, matrices: Tensor, pairs: Tensor, counts: Tensor
) -> Tensor:
    (taps, inputs, outputs), rows, result = matrices.shape, len(grad), zeros_for_atomics(matrices)
    _, depth, width, stages = _TILES[grad.itemsize]
    block_inputs, block_outputs = block_size(inputs, width, 16), block_size(outputs, width, 16)
    tiles = taps * ceil_div(inputs, block_inputs) * ceil_div(outputs, block_outputs)
    share = 512 * (min(rows * tiles // _PROGRAMS, 2**14) // 512 + 1)
    launch(
        kernels.weight_gradient,
        (tiles * ceil_div(rows, share),),
        *(features.contiguous(), grad, pairs, counts, result, rows, taps, inputs, outputs, share),
        ALIGN=math.gcd(inputs, outputs, 16),
        PRECISION=dot_precision(grad),
        BLOCK_PAIRS=min(depth * width // max(block_inputs, block_outputs), 128),
        BLOCK_INPUTS=block_inputs,
        BLOCK_OUTPUTS=block_outputs,
        num_stages=stages,
    )
    return result


def _backward(
    *,
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    needs: Sequence[bool],
    owners: Tensor | None = None,
    outputs_first: bool = False,
) -> list[Tensor | None]:
    grad, table, owners = grad.contiguous(), table.contiguous(), _contiguous(owners)
    matrices, grad_features, grad_weight = as_matrices(weight, outputs_first), None, None
    pairs, counts = _list_pairs(table, len(features), owners)
    if needs[1]:
        sums = _weight_gradient(grad, features, matrices, pairs, counts)
        grad_weight = (sums.permute(2, 0, 1) if outputs_first else sums).reshape(weight.shape)
    del pairs
    if needs[0]:
        # The gradient is a convolution by the reversed rulebook, which a symmetric one already is
        # once its taps are mirrored.
        if not symmetric:
            table = reverse_rulebook(table, features, owners)
            order = None if order is None else sort_by_tap_mask(table)
        duplicates: Sequence[Tensor | None] = None, None, None
        if owners is not None:
            duplicates = owners, _site_sums(grad, owners, mark := counts[-1:]), mark
        grad_features = _multiply(
            grad, matrices.mT, table, order, _Epilogue(), symmetric, duplicates
        )
    return [grad_features, grad_weight, grad.sum(0, dtype=torch.float32) if needs[2] else None]


def _refuse(*, features: Tensor) -> str | None:
    return dtype_refusal(features) or atomics_refusal()


for _op in "sparse_conv", "sparse_conv_on_sites":
    backend.register(_op, _convolve, _backward, _refuse)
backend.register("sparse_conv_fused", _convolve, refuse=lambda *, features: dtype_refusal(features))
