"""Launchers of sparse convolution, an implicit GEMM over a rulebook.

The operators' schemas call the rulebook `table`. It is (M, K) int32, and holds the input row that
each output row reads at each kernel offset (tap), or -1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends import cuda
from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_aligned,
    as_indices,
    as_portable,
    launch,
    launch_packed,
    register,
    working_dtype,
)
from cvops.backends.common.sparse._duplicate_sites import (
    kernel_sums_duplicates,
    may_have_duplicates,
    sums_by_site,
)
from cvops.backends.common.sparse.plans import keep, kept
from cvops.backends.common.sparse.rulebook import is_owner, reverse_rulebook, sort_by_tap_mask
from cvops.backends.python.sparse.moving import as_matrices, scales_and_shifts
from cvops.registry.tensors import widened


def spare_channels(tensor: Tensor) -> int:
    """Returns how many channels of zeros `as_rows` appends to the second axis."""
    return 0 if tensor.is_cpu else -tensor.shape[1] % (16 // tensor.itemsize)


def as_rows(rows: Tensor) -> Tensor:
    """Returns features (N, C) in the layout that the kernels need.

    The CPU needs contiguous float32 or float64. CUDA needs each row to be a whole number of aligned
    16-byte packs, so the channels are padded with zeros.
    """
    if rows.is_cpu:
        return as_portable(rows)
    spare = -rows.shape[1] % (16 // rows.itemsize)
    return as_aligned(F.pad(rows, (0, spare)) if spare else rows)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None else tensor.contiguous()


def _as_weight(weight: Tensor) -> Tensor:
    """The CUDA kernels take any strides only for three axes."""
    return weight if weight.ndim == 3 else weight.contiguous()


def _cpu_matrices(weight: Tensor, outputs_first: bool, dtype: torch.dtype) -> Tensor:
    return widened(as_matrices(weight, outputs_first).to(dtype))


def _multiply_on_cpu(
    rows: Tensor,
    matrices: Tensor,
    table: Tensor,
    *,
    scales: Tensor | None = None,
    shifts: Tensor | None = None,
    residual: Tensor | None = None,
    negative_slope: float = 1,
    mirrored: bool = False,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    output = new_output(rows, (table.shape[0], matrices.shape[2]))
    if indices is not None and (indices != expected_indices).any():
        return output.fill_(torch.nan)
    terms = (x if x is None else as_portable(x) for x in (scales, shifts, residual))
    operands = rows, widened(matrices), table.contiguous(), *terms, output
    launch("sparse_conv", *operands, is_mirrored=mirrored, negative_slope=negative_slope)
    return output


def multiply(
    rows: Tensor,
    weight: Tensor,
    bias: Any,
    table: Tensor,
    order: Any,
    *,
    mirrored: bool = False,
    busy_share: float = 1,
    owners: Tensor | None = None,
    indices: Any = None,
    expected_indices: Any = None,
    outputs_first: bool = False,
) -> Tensor:
    """Runs the implicit GEMM: output[m] = bias + the sum over k of rows[table[m, k]] @ weight[k].

    `rows` come from `as_rows`. `mirrored` reverses the weight's taps. If `indices` differ from
    `expected_indices`, the rulebook is stale and the whole result is NaN.

    The rest is for CUDA alone, and on the CPU the weight must be (K, I, O). `order` lists the output
    rows in the order in which to tile them. `busy_share` estimates the fraction of its entries that
    name a row, and only chooses a kernel. `owners` make a mirrored call allow for duplicate sites.
    """
    if rows.is_cpu:
        compared = {"indices": indices, "expected_indices": expected_indices}
        return _multiply_on_cpu(rows, weight, table, shifts=bias, mirrored=mirrored, **compared)
    if indices is not None:
        indices, expected_indices = as_indices(indices), as_indices(expected_indices)
    output = rows.new_empty(size=(table.shape[0], weight.shape[0 if outputs_first else -1]))
    operands = rows, _as_weight(weight), _dense(bias), table.contiguous(), _dense(order), owners
    options = {"outputs_first": outputs_first, "is_mirrored": mirrored, "busy_share": busy_share}
    launch_packed("sparse_conv", (*operands, indices, expected_indices, output), options)
    return output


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
    if features.is_cpu:
        weight = _cpu_matrices(weight, outputs_first, features.dtype)
        bias = bias if bias is None else bias.to(features.dtype)
    output = multiply(
        as_rows(features),
        weight,
        bias,
        table,
        order,
        indices=indices,
        expected_indices=expected_indices,
        outputs_first=outputs_first,
    )
    return output if output.dtype is features.dtype else output.to(features.dtype)


def _convolve_fused(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    indices: Any,
    expected_indices: Any,
    outputs_first: bool,
    mean: Tensor | None,
    variance: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float,
) -> Tensor:
    rows, norm = as_rows(features), (mean, variance, norm_weight, norm_bias)
    if rows.is_cpu:
        bias = bias if bias is None else bias.to(features.dtype)
        scales, shifts = scales_and_shifts(bias, *norm, eps)
        return _multiply_on_cpu(
            rows,
            _cpu_matrices(weight, outputs_first, features.dtype),
            table,
            scales=scales,
            shifts=shifts,
            residual=residual,
            negative_slope=negative_slope,
            indices=indices,
            expected_indices=expected_indices,
        ).to(features.dtype)
    if indices is not None:
        indices, expected_indices = as_indices(indices), as_indices(expected_indices)
    output = rows.new_empty(size=(table.shape[0], weight.shape[0 if outputs_first else -1]))
    product = rows, _as_weight(weight), _dense(bias), table.contiguous(), _dense(order)
    steps = *map(_dense, norm), residual if residual is None else as_rows(residual)
    options = {"outputs_first": outputs_first, "eps": eps, "negative_slope": negative_slope}
    launch_packed(
        "sparse_conv_fused", (*product, indices, expected_indices, *steps, output), options
    )
    return output


def weight_gradient(rows: Tensor, upstream: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient (K, I, O) for the rulebook's K taps. `weight` gives only I and O."""
    gradient = new_output(upstream, (table.shape[1], *weight.shape[1:]))
    launch("sparse_weight_gradient", rows, upstream, table, gradient)
    return gradient


def gradient_operands(
    upstream: Tensor, features: Tensor, table: Tensor, symmetric: bool, owners: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the rows, rulebook and owners with which a convolution gives the features' gradient.

    That convolution has the transposed weights. A symmetric rulebook is its own reverse once the
    taps are mirrored, so it is used as it is. The rows start with those of `upstream`.
    """
    if symmetric and (owners is None or kernel_sums_duplicates(upstream)):
        return upstream, table, _dense(owners)
    if owners is not None and may_have_duplicates(owners):
        # Every row at a neighbouring site read the owner, so the owner must gather that site's
        # summed gradient. Those sums are appended to `upstream`. At the centre tap each row read
        # itself, so that entry still names a plain row.
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None]
        is_centre = table == rows
        by_site = table.where(is_owner(owners)[:, None] & ~is_centre, -1)
        by_site = by_site if symmetric else reverse_rulebook(by_site, features)
        table = torch.where(is_centre, rows, by_site + len(table) * (by_site >= 0).int())
        return torch.cat([upstream, sums_by_site(upstream, owners)]), table, None
    return upstream, table if symmetric else reverse_rulebook(table, features), None


def _new_pair_lists(table: Tensor) -> Tensor:
    """Returns the memory that `size_of_pair_lists` in pair_lists.cuh asks for."""
    rows, taps = table.shape
    segments = -(-rows // cuda.library().constants["rows_per_pair_segment"])
    return table.new_empty(size=((2 * rows + segments) * taps,))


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
    upstream, table = as_rows(grad), table.contiguous()
    rows = as_rows(features) if needs[1] else None
    reverse = grad_features = grad_weight = None
    if needs[0]:
        upstream, reverse, owners = gradient_operands(upstream, features, table, symmetric, owners)
    grad_bias = grad.sum(0, dtype=working_dtype(grad)) if needs[2] else None

    if grad.is_cpu:
        matrices = _cpu_matrices(weight, outputs_first, features.dtype)
        if rows is not None:
            by_tap = weight_gradient(rows, upstream, table, matrices)
            grad_weight = (by_tap.permute(2, 0, 1) if outputs_first else by_tap).reshape(
                weight.shape
            )
        if reverse is not None:
            grad_features = _multiply_on_cpu(upstream, matrices.mT, reverse, mirrored=symmetric)
        return [grad_features, grad_weight, grad_bias]

    pair_lists = kept_lists = None
    if rows is not None:
        grad_weight = weight.new_empty(size=weight.shape)
        kept_lists = kept(table, ("pair lists", rows.shape[0]))
        pair_lists = _new_pair_lists(table) if kept_lists is None else kept_lists
    if reverse is not None:
        grad_features = upstream.new_empty(size=features.shape)
        order = order if order is None or symmetric else sort_by_tap_mask(reverse)
    operands = upstream, rows, _as_weight(weight), table, pair_lists, reverse, _dense(order)
    options = {
        "outputs_first": outputs_first,
        "is_mirrored": symmetric,
        "has_pair_lists": kept_lists is not None,
    }
    launch_packed(
        "sparse_conv_backward", (*operands, _dense(owners), grad_features, grad_weight), options
    )
    if rows is not None and kept_lists is None:
        keep(table, ("pair lists", rows.shape[0]), pair_lists)
    return [grad_features, grad_weight, grad_bias]


def _double_backward(
    *,
    cotangents: Sequence[Any],
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    needs: Sequence[bool],
    owners: Tensor | None = None,
    outputs_first: bool = False,
) -> list[Tensor | None] | None:
    """The op is linear in the features and in the weight, so a cotangent stands in for each."""
    features_cotangent, weight_cotangent, bias_cotangent = cotangents
    if grad.itemsize == 2:  # Decline, as 16-bit terms would be rounded before they are added.
        return None
    wanted = (
        needs[1] and weight_cotangent is not None,
        needs[2] and features_cotangent is not None,
        False,
    )
    rows = features if features_cotangent is None else features_cotangent
    matrices = weight if weight_cotangent is None else weight_cotangent
    gradients = _backward(
        grad=grad,
        features=rows,
        weight=matrices,
        table=table,
        order=order,
        symmetric=symmetric,
        needs=wanted,
        owners=owners,
        outputs_first=outputs_first,
    )
    if not needs[0]:
        return [None, *gradients]
    total = grad.new_zeros(grad.shape)
    for rows, matrices in (features_cotangent, weight), (features, weight_cotangent):
        if rows is not None and matrices is not None:
            total += _convolve(
                rows, matrices, None, table, order, symmetric, outputs_first=outputs_first
            )
    return [total if bias_cotangent is None else total + bias_cotangent, *gradients]


for _op in "sparse_conv", "sparse_conv_on_sites":
    register(_op, _convolve, _backward, double_backward=_double_backward)
register("sparse_conv_fused", _convolve_fused)
