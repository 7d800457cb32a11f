"""Launchers of ungrouped sparse convolution, which is an implicit GEMM over a rulebook.

The operators' schemas call the rulebook `table`. It is (M, K) int32, and holds the input row that
each output row reads at each kernel offset (tap), or -1.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from cvops.backends.common.core.native import (
    as_aligned,
    as_portable,
    launch,
    planned,
    register,
    working_dtype,
)
from cvops.backends.common.sparse._gradients import double_backward_of, gradient_operands
from cvops.backends.common.sparse.cache import run_with_cache
from cvops.backends.common.sparse.rulebook import sort_by_tap_mask

_convolve_on_sites, _gradients = planned("sparse_conv_on_sites"), planned("sparse_conv_backward")


def as_rows(rows: Tensor) -> Tensor:
    """Returns features (N, C) in the layout that the kernels need.

    The CPU needs contiguous float32 or float64. CUDA needs each row to be a whole number of aligned
    16-byte packs, so the channels are padded with zeros.
    """
    if rows.is_cpu:
        return as_portable(rows)
    if not (spare := -rows.shape[1] % (16 // rows.itemsize)):
        return as_aligned(rows)
    padded = rows.new_empty(size=(rows.shape[0], rows.shape[1] + spare))
    launch("pad_sparse_rows", rows.contiguous(), padded)
    return padded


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
