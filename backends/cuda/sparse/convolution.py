"""Launchers of sparse convolution on CUDA. Each pass is one native call."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.common.core.native import allows_tf32, launch_packed, working_dtype
from cvops.backends.common.sparse.convolution import (
    as_rows,
    double_backward_of,
    gradient_operands,
    multiply_on_cuda,
)
from cvops.backends.common.sparse.plans import keep, kept
from cvops.backends.common.sparse.rulebook import sort_by_tap_mask
from cvops.backends.cuda import backend, library


def convolve(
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
    groups: int = 1,
) -> Tensor:
    options = {
        "outputs_first": outputs_first,
        "is_mirrored": False,
        "busy_share": 1.0,
        "groups": groups,
    }
    return multiply_on_cuda(
        as_rows(features), weight, bias, table, order, None, indices, expected_indices, options
    )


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
    output = features.new_empty(size=(table.shape[0], weight.shape[0 if outputs_first else -1]))
    product = weight, bias, table, order, indices, expected_indices
    norm = mean, variance, norm_weight, norm_bias
    operands = (
        as_rows(features),
        *[x if x is None else x.contiguous() for x in (*product, *norm)],
        residual if residual is None else as_rows(residual),
        output,
    )
    options = {
        "outputs_first": outputs_first,
        "eps": eps,
        "negative_slope": negative_slope,
        "allows_tf32": allows_tf32(features),
    }
    launch_packed("sparse_conv_fused", operands, options)
    return output


def _new_pair_lists(table: Tensor) -> Tensor:
    """Returns the memory that `size_of_pair_lists` in pair_lists.cuh asks for."""
    rows, taps = table.shape
    segments = -(-rows // library().constants["rows_per_pair_segment"])
    return table.new_empty(size=((2 * rows + segments) * taps,))


def backward(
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
    groups: int = 1,
) -> list[Tensor | None]:
    upstream, table = as_rows(grad), table.contiguous()
    rows = reverse = pair_lists = kept_lists = grad_features = grad_weight = None
    lists_name = "pair lists", features.shape[0]
    if needs[0]:
        upstream, reverse, owners = gradient_operands(upstream, features, table, symmetric, owners)
        if order is not None:
            order = order.contiguous() if symmetric else sort_by_tap_mask(reverse)
        grad_features = upstream.new_empty(size=features.shape)
    if needs[1]:
        rows, grad_weight = as_rows(features), weight.new_empty(size=weight.shape)
        kept_lists = kept(table, lists_name)
        pair_lists = _new_pair_lists(table) if kept_lists is None else kept_lists
    weight = weight if weight.ndim == 3 else weight.contiguous()
    operands = upstream, rows, weight, table, pair_lists, reverse, order, owners
    options = {
        "outputs_first": outputs_first,
        "is_mirrored": symmetric,
        "has_pair_lists": kept_lists is not None,
        "allows_tf32": allows_tf32(grad),
        "groups": groups,
    }
    launch_packed("sparse_conv_backward", (*operands, grad_features, grad_weight), options)
    if pair_lists is not kept_lists:
        keep(table, lists_name, pair_lists)
    grad_bias = grad.sum(0, dtype=working_dtype(grad)) if needs[2] else None
    return [grad_features, grad_weight, grad_bias]


for _op in "sparse_conv", "sparse_conv_on_sites":
    backend.register(
        _op, convolve, backward, double_backward=double_backward_of(convolve, backward)
    )
backend.register("sparse_conv_fused", _convolve_fused)
