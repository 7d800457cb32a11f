"""The launchers of convolution over a table of pairs."""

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
    """The zeros that `as_rows` adds to the second axis."""
    return 0 if tensor.is_cpu else -tensor.shape[1] % (16 // tensor.itemsize)


def as_rows(rows: Tensor) -> Tensor:
    """As the kernels read them: float32 on the CPU, and whole packs of 16 bytes on CUDA."""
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
    """`busy_share` guesses how much of `order` names rows. `owners` are for CUDA, if mirrored."""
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
    """For the table's taps. The weight gives only the numbers of channels."""
    gradient = new_output(upstream, (table.shape[1], *weight.shape[1:]))
    launch("sparse_weight_gradient", rows, upstream, table, gradient)
    return gradient


def _features_gradient(
    upstream: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    owners: Tensor | None,
) -> Tensor:
    if symmetric and (owners is None or kernel_sums_duplicates(upstream)):
        owners = owners if owners is None else owners.contiguous()
        return multiply(upstream, weight.mT, None, table, order, mirrored=True, owners=owners)
    if owners is not None and may_have_duplicates(owners):
        # An owner was read by all rows at the neighbouring sites, so it gathers their sums, which
        # follow the rows. At the centre tap, each row was read by itself.
        rows = torch.arange(len(table), dtype=torch.int32, device=table.device)[:, None]
        is_centre = table == rows
        by_site = table.where(is_owner(owners)[:, None] & ~is_centre, -1)
        by_site = by_site if symmetric else reverse_rulebook(by_site, features)
        table = torch.where(is_centre, rows, by_site + len(table) * (by_site >= 0).int())
        upstream = torch.cat([upstream, sums_by_site(upstream, owners)])
    elif not symmetric:
        table = reverse_rulebook(table, features)
    if order is not None and table.is_cuda and not symmetric:
        order = sort_by_tap_mask(table)
    return multiply(upstream, weight.mT, None, table, order, mirrored=symmetric)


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
    if needs[1]:  # first, so that its scratch is gone before the features' gradient comes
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
    """It is linear in the features and in the weight, so each cotangent takes the place of one."""
    features_cotangent, weight_cotangent, bias_cotangent = cotangents
    if grad.itemsize == 2:  # whose terms would be rounded before they are added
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
