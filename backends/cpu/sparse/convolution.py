"""Launchers of sparse convolution on the CPU, whose kernels take float32 and float64."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.native import working_dtype
from cvops.backends.common.sparse.convolution import (
    as_rows,
    double_backward_of,
    gradient_operands,
    multiply_on_cpu,
    weight_gradient,
)
from cvops.backends.cpu import backend
from cvops.backends.python.sparse.moving import as_matrices, rounded, scales_and_shifts


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None = None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
    outputs_first: bool = False,
) -> Tensor:
    return multiply_on_cpu(
        as_rows(features),
        as_matrices(weight, outputs_first).to(features.dtype),
        table,
        shifts=bias if bias is None else bias.to(features.dtype),
        indices=indices,
        expected_indices=expected_indices,
    ).to(features.dtype)


def _convolve_fused(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    indices: Tensor | None,
    expected_indices: Tensor | None,
    outputs_first: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float,
) -> Tensor:
    bias = bias if bias is None else rounded(bias, features)
    scales, shifts = scales_and_shifts(bias, mean, variance, norm_weight, norm_bias, eps)
    return multiply_on_cpu(
        as_rows(features),
        as_matrices(weight, outputs_first).to(features.dtype),
        table,
        scales=scales,
        shifts=shifts,
        residual=residual,
        negative_slope=negative_slope,
        indices=indices,
        expected_indices=expected_indices,
    ).to(features.dtype)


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
    gradients: list[Tensor | None] = [None, None, None]
    upstream, table = as_rows(grad), table.contiguous()
    matrices = as_matrices(weight, outputs_first).to(features.dtype)
    if needs[1]:  # This goes first, so its scratch is freed before the next gradient is allocated.
        by_tap = weight_gradient(as_rows(features), upstream, table, matrices)
        gradients[1] = (by_tap.permute(2, 0, 1) if outputs_first else by_tap).reshape(weight.shape)
    if needs[0]:
        rows, reverse, _ = gradient_operands(upstream, features, table, symmetric, owners)
        gradients[0] = multiply_on_cpu(rows, matrices.mT, reverse, mirrored=symmetric)
    if needs[2]:
        gradients[2] = grad.sum(0, dtype=working_dtype(grad))
    return gradients


for _op in "sparse_conv", "sparse_conv_on_sites":
    backend.register(
        _op, _convolve, _backward, double_backward=double_backward_of(_convolve, _backward)
    )
backend.register("sparse_conv_fused", _convolve_fused)
