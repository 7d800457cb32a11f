"""Launchers of sparse convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.backends.triton import backend
from cvops.backends.triton.core.launch import (
    LazyKernels,
    atomics_refusal,
    block_size,
    ceil_div,
    dot_precision,
    dtype_refusal,
    launch,
)
from cvops.backends.triton.sparse.rulebook import reverse_rulebook, sort_by_tap_mask

kernels = LazyKernels("sparse._convolution_kernels")

# The gradient of the weights is split among about this many programs, or more if it has more tiles.
_PROGRAMS = 4096
# rows, inputs, outputs, warps, stages; and pairs, height, width, warps, stages
TILE = {
    2: ((128, 32, 128, 4, 5), (32, 128, 128, 4, 5)),
    4: ((64, 16, 64, 4, 3), (16, 64, 64, 4, 3)),
}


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


def _strides(weight: Tensor, outputs_first: bool) -> tuple[int, int]:
    """Returns a contiguous weight's strides for taps, and for the channels that are not last."""
    if outputs_first:
        return weight.shape[-1], math.prod(weight.shape[1:])
    return weight.shape[-2] * weight.shape[-1], weight.shape[-1]


def _multiply(
    features: Tensor,
    weight: Tensor,
    outputs_first: bool,
    table: Tensor,
    order: Tensor | None,
    outputs: int,
    epilogue: _Epilogue,
    *,
    is_transposed: bool = False,
    is_mirrored: bool = False,
    duplicates: Sequence[Tensor | None] = (None, None, None),
) -> Tensor:
    (rows, taps), (sources, inputs) = table.shape, features.shape
    output = features.new_empty(rows, outputs)
    block_rows, most_inputs, most_outputs, warps, stages = TILE[features.itemsize][0]
    block_outputs = block_size(outputs, most_outputs, 16)
    launch(
        kernels.convolve,
        (ceil_div(rows, block_rows) * ceil_div(outputs, block_outputs),),
        *map(_contiguous, (features, weight.to(features.dtype), table, order, output)),
        *(rows, sources, taps, inputs, outputs, *_strides(weight, outputs_first), int(is_mirrored)),
        *duplicates,
        *map(_contiguous, epilogue),
        ALIGN=math.gcd(inputs, outputs, 16),
        INPUTS_ARE_ADJACENT=outputs_first != is_transposed,
        PRECISION=dot_precision(features),
        BLOCK_ROWS=block_rows,
        BLOCK_INPUTS=block_size(inputs, most_inputs, 16),
        BLOCK_OUTPUTS=block_outputs,
        num_warps=warps,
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
    is_stale = None if indices is None else (indices != expected_indices).any()
    norm = mean, variance, norm_weight, norm_bias, eps
    epilogue = _Epilogue(is_stale, bias, *norm, residual, negative_slope)
    outputs = weight.shape[0 if outputs_first else -1]
    return _multiply(features, weight, outputs_first, table, order, outputs, epilogue)


def _site_sums(grad: Tensor, owners: Tensor, has_duplicates: Tensor) -> Tensor:
    """Returns rows in which each owner has the sum over its site, if any site has several rows."""
    sums = torch.empty_like(grad, dtype=torch.float32)
    rounded = sums if grad.dtype is torch.float32 else torch.empty_like(grad)
    for phase in range(2 if rounded is sums else 3):
        arguments = grad, owners, has_duplicates, sums, rounded, *grad.shape, phase
        launch(
            kernels.sum_by_site, (min(ceil_div(grad.numel(), 512), 1024),), *arguments, BLOCK=512
        )
    return rounded


def _weight_gradient(
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    outputs_first: bool,
    pairs: Tensor,
    counts: Tensor,
) -> Tensor:
    result = weight.new_zeros(weight.shape, dtype=torch.float32)
    left, right = (grad, features) if outputs_first else (features, grad)
    (taps, _, rows), height, width = pairs.shape, left.shape[1], right.shape[1]
    block_pairs, most_height, most_width, warps, stages = TILE[grad.itemsize][1]
    block_height, block_width = (
        block_size(height, most_height, 16),
        block_size(width, most_width, 16),
    )
    tiles = taps * ceil_div(height, block_height) * ceil_div(width, block_width)
    share = 512 * (min(rows * tiles // _PROGRAMS, 2**14) // 512 + 1)
    launch(
        kernels.weight_gradient,
        (tiles * ceil_div(rows, share),),
        *(left, right, pairs, counts, result, rows, taps, height, width),
        *(*_strides(weight, outputs_first), int(outputs_first), share),
        ALIGN=math.gcd(height, width, 16),
        PRECISION=dot_precision(grad),
        BLOCK_PAIRS=min(block_pairs * most_width // max(block_height, block_width), 128),
        BLOCK_HEIGHT=block_height,
        BLOCK_WIDTH=block_width,
        num_warps=warps,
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
    (rows, taps), (sources, inputs) = table.shape, features.shape
    grad_features = grad_weight = None
    pairs, counts, block_taps = (
        table.new_empty(taps, 2, rows),
        table.new_zeros(taps + 1),
        block_size(taps, 32),
    )
    launch(
        kernels.list_pairs,
        (ceil_div(rows, 2048 // block_taps), ceil_div(taps, block_taps)),
        *(table, owners, pairs, counts, rows, sources, taps),
        BLOCK_ROWS=2048 // block_taps,
        BLOCK_TAPS=block_taps,
    )
    if needs[1]:
        features = features.contiguous()
        grad_weight = _weight_gradient(grad, features, weight, outputs_first, pairs, counts)
    del pairs
    if needs[0]:
        # The gradient is a convolution by the reversed rulebook, which a symmetric one already is
        # once its taps are mirrored.
        if not symmetric:
            table = reverse_rulebook(table, features, owners)
            order = None if order is None else sort_by_tap_mask(table)
        duplicates: Sequence[Tensor | None] = None, None, None
        if owners is not None:
            duplicates = owners, _site_sums(grad, owners, flag := counts[taps:]), flag
        grad_features = _multiply(
            *(grad, weight, outputs_first, table, order, inputs, _Epilogue()),
            is_transposed=True,
            is_mirrored=symmetric,
            duplicates=duplicates,
        )
    return [grad_features, grad_weight, grad.sum(0, dtype=torch.float32) if needs[2] else None]


def _refuse(*, features: Tensor) -> str | None:
    return dtype_refusal(features) or atomics_refusal()


for _op in "sparse_conv", "sparse_conv_on_sites":
    backend.register(_op, _convolve, _backward, _refuse)
backend.register("sparse_conv_fused", _convolve, refuse=lambda *, features: dtype_refusal(features))
