"""What the launchers of sparse convolution share. It is an implicit GEMM over a rulebook.

The operators' schemas call the rulebook `table`. It is (M, K) int32, and holds the input row that
each output row reads at each kernel offset (tap), or -1.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    allows_tf32,
    as_aligned,
    as_portable,
    launch,
    launch_packed,
)
from cvops.backends.common.sparse._duplicate_sites import (
    kernel_sums_duplicates,
    may_have_duplicates,
    sums_by_site,
)
from cvops.backends.common.sparse.rulebook import is_owner, reverse_rulebook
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


def multiply_on_cpu(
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
    """Runs `sparse_conv` of cpu/sparse/convolution.cpp, which describes the arguments."""
    output = new_output(rows, (table.shape[0], matrices.shape[2]))
    if indices is not None and expected_indices is not None and (indices != expected_indices).any():
        return output.fill_(torch.nan)
    terms = (x if x is None else as_portable(x) for x in (scales, shifts, residual))
    operands = rows, widened(matrices), table.contiguous(), *terms, output
    launch("sparse_conv", *operands, is_mirrored=mirrored, negative_slope=negative_slope)
    return output


def multiply_on_cuda(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    owners: Tensor | None,
    indices: Any,
    expected_indices: Any,
    options: dict[str, Any],
) -> Tensor:
    """Runs `sparse_conv` of cuda/sparse/convolution.cu, which describes the arguments."""
    sides = weight.shape
    output = rows.new_empty(size=(table.shape[0], sides[0 if options["outputs_first"] else -1]))
    operands = (
        rows,
        weight if len(sides) == 3 else weight.contiguous(),
        bias if bias is None else bias.contiguous(),
        table.contiguous(),
        order if order is None else order.contiguous(),
        owners,
        indices if indices is None else indices.contiguous(),
        indices if indices is None else expected_indices.contiguous(),
        output,
    )
    options["allows_tf32"] = allows_tf32(rows)
    launch_packed("sparse_conv", operands, options)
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
) -> Tensor:
    """Runs the implicit GEMM: output[m] = bias + the sum over k of rows[table[m, k]] @ weight[k].

    `rows` come from `as_rows`. `mirrored` reverses the weight's taps. If `indices` differ from
    `expected_indices`, the rulebook is stale and the whole result is NaN.

    The rest is for CUDA alone. `order` lists the output rows in the order in which to tile them.
    `busy_share` estimates the fraction of its entries that name a row, and only chooses a kernel.
    `owners` make a mirrored call allow for duplicate sites.
    """
    if rows.is_cpu:
        compared = {"indices": indices, "expected_indices": expected_indices}
        return multiply_on_cpu(rows, weight, table, shifts=bias, mirrored=mirrored, **compared)
    options = {
        "outputs_first": False,
        "is_mirrored": mirrored,
        "busy_share": busy_share,
        "groups": 1,
    }
    return multiply_on_cuda(
        rows, weight, bias, table, order, owners, indices, expected_indices, options
    )


def weight_gradient(rows: Tensor, upstream: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient (K, I, O) for the rulebook's K taps. `weight` gives only I and O."""
    gradient = new_output(upstream, (table.shape[1], *weight.shape[1:]))
    options = {} if rows.is_cpu else {"allows_tf32": allows_tf32(rows)}
    launch("sparse_weight_gradient", rows, upstream, table, gradient, **options)
    return gradient


def gradient_operands(
    upstream: Tensor, features: Tensor, table: Tensor, symmetric: bool, owners: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the rows, rulebook and owners with which a convolution gives the features' gradient.

    That convolution has the transposed weights. A symmetric rulebook is its own reverse once the
    taps are mirrored, so it is used as it is. The rows start with those of `upstream`.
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
        return torch.cat([upstream, sums_by_site(upstream, owners)]), table, None
    return upstream, table if symmetric else reverse_rulebook(table, features), None


def double_backward_of(
    convolve: Callable[..., Tensor], backward: Callable[..., list[Tensor | None]]
) -> Callable[..., list[Tensor | None] | None]:
    """The op is linear in the features and in the weight, so a cotangent stands in for each."""

    def double_backward(
        *,
        cotangents: Sequence[Any],
        grad: Tensor,
        features: Tensor,
        weight: Tensor,
        table: Tensor,
        symmetric: bool,
        needs: Sequence[bool],
        owners: Tensor | None = None,
        order: Tensor | None = None,
        outputs_first: bool = False,
        groups: int | None = None,
    ) -> list[Tensor | None] | None:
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
        options: dict[str, Any] = {"table": table, "symmetric": symmetric}
        options |= (
            {"groups": groups} if groups else {"order": order, "outputs_first": outputs_first}
        )
        gradients = backward(
            grad=grad, features=rows, weight=matrices, needs=wanted, owners=owners, **options
        )
        if not needs[0]:
            return [None, *gradients]
        total = grad.new_zeros(grad.shape)
        for rows, matrices in (features_cotangent, weight), (features, weight_cotangent):
            if rows is not None and matrices is not None:
                total += convolve(rows, matrices, None, **options)
        return [total if bias_cotangent is None else total + bias_cotangent, *gradients]

    return double_backward
