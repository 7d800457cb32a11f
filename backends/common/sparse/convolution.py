"""Launchers of ungrouped sparse convolution, which is an implicit GEMM over a rulebook.

The operators' schemas call the rulebook `table`. It is (M, K) int32, and holds the input row that
each output row reads at each kernel offset (tap), or -1.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    allows_tf32,
    as_aligned,
    as_portable,
    launch,
    launch_packed,
    planned,
    register,
    working_dtype,
)
from cvops.backends.common.sparse._gradients import double_backward_of, gradient_operands
from cvops.backends.common.sparse.cache import run_with_cache
from cvops.backends.common.sparse.rulebook import sort_by_tap_mask
from cvops.registry.tensors import widened

_convolve_on_sites, _gradients = planned("sparse_conv_on_sites"), planned("sparse_conv_backward")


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
    if not (spare := spare_channels(rows)):
        return as_aligned(rows)
    padded = rows.new_empty(size=(rows.shape[0], rows.shape[1] + spare))
    launch("pad_sparse_rows", rows.contiguous(), padded)
    return padded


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


def pair_lists_name(features: Tensor) -> Hashable:
    """Names, in a rulebook's cache, the lists from which CUDA computes a weight's gradient."""
    return "pair lists", features.shape[0]


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    outputs_first: bool,
) -> Tensor:
    """The forward pass of either op, without the arguments that change no gradient."""
    layer = features, weight, bias, table, order, symmetric
    return _convolve_on_sites(*layer, None, None, None, outputs_first)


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
    rows, reverse = grad, None
    if needs[0]:
        rows, reverse, owners = gradient_operands(grad, features, table, symmetric, owners)
        if grad.is_cpu:
            weight = weight.to(grad.dtype)
        elif order is not None and not symmetric:
            order = sort_by_tap_mask(reverse)
    operands = rows, features if needs[1] else None, weight, table, reverse, order, owners
    gradients = run_with_cache(
        _gradients, (*operands, outputs_first, symmetric), table, [pair_lists_name(features)]
    )
    return [*gradients, grad.sum(0, dtype=working_dtype(grad)) if needs[2] else None]


for _op in "sparse_conv", "sparse_conv_on_sites":
    register(_op, planned(_op), _backward, double_backward=double_backward_of(_convolve, _backward))
register("sparse_conv_fused", planned("sparse_conv_fused"))
