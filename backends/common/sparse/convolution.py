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

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_aligned,
    as_indices,
    as_portable,
    launch,
    register,
    working_dtype,
)
from cvops.backends.common.sparse._duplicate_sites import (
    kernel_sums_duplicates,
    may_have_duplicates,
    sums_by_site,
)
from cvops.backends.common.sparse.rulebook import is_owner, reverse_rulebook, sort_by_tap_mask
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
    spare = spare_channels(rows)
    return as_aligned(F.pad(rows, (0, spare)) if spare else rows)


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
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    """Runs the implicit GEMM: output[m] = bias + the sum over k of rows[table[m, k]] @ weight[k].

    `rows` come from `as_rows`. `mirrored` reverses the weight's taps. If `indices` differ from
    `expected_indices`, the rulebook is stale and the whole result is NaN.

    The rest is for CUDA alone. `order` lists the output rows in the order in which to tile them.
    `busy_share` estimates the fraction of its entries that name a row, and only chooses a kernel.
    `owners` make a mirrored call allow for duplicate sites.
    """
    output, table = new_output(rows, (len(table), weight.shape[2])), table.contiguous()
    bias = bias if bias is None else as_portable(bias)
    if indices is not None and expected_indices is not None:
        indices, expected_indices = as_indices(indices), as_indices(expected_indices)
        if rows.is_cpu and (indices != expected_indices).any():
            return output.fill_(torch.nan)
    if rows.is_cpu:
        launch("sparse_conv", rows, widened(weight), bias, table, output, is_mirrored=mirrored)
        return output
    order = order if order is None else order.contiguous()
    operands = rows, weight, bias, table, order, owners, indices, expected_indices, output
    launch("sparse_conv", *operands, is_mirrored=mirrored, busy_share=busy_share)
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
) -> Tensor:
    operands = as_rows(features), weight, bias, table, order
    output = multiply(*operands, indices=indices, expected_indices=expected_indices)
    return output if output.dtype is features.dtype else output.to(features.dtype)


def weight_gradient(rows: Tensor, upstream: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient (K, I, O) for the rulebook's K taps. `weight` gives only I and O."""
    gradient = new_output(upstream, (table.shape[1], *weight.shape[1:]))
    launch("sparse_weight_gradient", rows, upstream, table, gradient)
    return gradient


def gradient_operands(
    upstream: Tensor, features: Tensor, table: Tensor, symmetric: bool, owners: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the rows and the rulebook whose convolution is the features' gradient.

    A symmetric rulebook is its own reverse once the taps are mirrored, so it is used as it is. The
    third result is `owners` if the kernel is left to allow for duplicate sites, and otherwise None.
    """
    if symmetric and (owners is None or kernel_sums_duplicates(upstream)):
        return upstream, table, owners if owners is None else owners.contiguous()
    if owners is not None and may_have_duplicates(owners):
        # Every row at a neighbouring site read the owner, so the owner must gather that site's
        # summed gradient. Those sums are appended to `upstream`. At the centre tap each row read
        # itself, so that entry still names a plain row.
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None]
        is_centre = table == rows
        by_site = table.where(is_owner(owners)[:, None] & ~is_centre, -1)
        by_site = by_site if symmetric else reverse_rulebook(by_site, features)
        table = torch.where(is_centre, rows, by_site + len(table) * (by_site >= 0).int())
        upstream = torch.cat([upstream, sums_by_site(upstream, owners)])
    elif not symmetric:
        table = reverse_rulebook(table, features)
    return upstream, table, None


def _features_gradient(
    upstream: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
) -> Tensor:
    """Runs the same implicit GEMM over the reversed rulebook, with transposed weights."""
    upstream, table, owners = gradient_operands(upstream, features, table, symmetric, owners)
    if order is not None and table.is_cuda and not symmetric:
        order = sort_by_tap_mask(table)
    return multiply(upstream, weight.mT, None, table, order, mirrored=symmetric, owners=owners)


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
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None, None, None]
    upstream, table = as_rows(grad), table.contiguous()
    if needs[1]:  # This goes first, so its scratch is freed before the next gradient is allocated.
        gradients[1] = weight_gradient(as_rows(features), upstream, table, weight)
    if needs[0]:
        gradients[0] = _features_gradient(
            upstream, features, weight, table, order, symmetric, owners
        )
    if needs[2]:
        gradients[2] = grad.sum(0, dtype=working_dtype(grad))
    return gradients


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
    )
    if not needs[0]:
        return [None, *gradients]
    total = grad.new_zeros(grad.shape)
    for rows, matrices in (features_cotangent, weight), (features, weight_cotangent):
        if rows is not None and matrices is not None:
            total += _convolve(rows, matrices, None, table, order, symmetric)
    return [total if bias_cotangent is None else total + bias_cotangent, *gradients]


for _op in "sparse_conv", "sparse_conv_on_sites":
    register(_op, _convolve, _backward, double_backward=_double_backward)
