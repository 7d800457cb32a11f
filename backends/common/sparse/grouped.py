"""Launchers of grouped sparse convolution, which keep what CUDA derives from a rulebook."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from cvops.backends.common.core.native import planned, register, working_dtype
from cvops.backends.common.sparse._gradients import double_backward_of, gradient_operands
from cvops.backends.common.sparse.cache import run_with_cache
from cvops.backends.common.sparse.convolution import as_rows, pair_lists_name
from cvops.backends.common.sparse.rulebook import TAP_ORDER

_convolve_on_cpu = planned("sparse_grouped_conv")
_convolve_with_cache = planned("sparse_grouped_conv_with_cache")
_features_gradient = planned("sparse_grouped_features_gradient")
_weight_gradient = planned("sparse_grouped_weight_gradient")


def _cached_names(rows: Tensor, last: Hashable) -> tuple[Hashable, ...]:
    """Names what those private ops derive from a rulebook over these input rows."""
    count = rows.shape[0]
    return ("row lists", count), ("order by locality", count), last


def _convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None = None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    layer = features, weight, bias, table, groups
    if features.is_cpu:
        return _convolve_on_cpu(*layer, symmetric, owners, indices, expected_indices)
    args, names = (*layer, indices, expected_indices), _cached_names(features, TAP_ORDER)
    return run_with_cache(_convolve_with_cache, args, table, names)[0]


def _backward(
    *,
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    grad_features = grad_weight = grad_bias = None
    upstream = as_rows(grad)
    if needs[1]:
        grad_weight, grad_bias = run_with_cache(
            _weight_gradient,
            (upstream, features, weight, table, groups, bool(needs[2])),
            table,
            _cached_names(features, pair_lists_name(features)),
        )
    if needs[0]:
        rows, reverse, owners = gradient_operands(upstream, features, table, symmetric, owners)
        (grad_features,) = run_with_cache(
            _features_gradient,
            (rows, weight, reverse, groups, owners, symmetric),
            reverse,
            _cached_names(rows, TAP_ORDER),
        )
    if needs[2] and grad_bias is None:
        grad_bias = grad.sum(0, dtype=working_dtype(grad))
    return [grad_features, grad_weight, grad_bias]


register(
    "sparse_grouped_conv",
    _convolve,
    _backward,
    double_backward=double_backward_of(_convolve, _backward),
)
