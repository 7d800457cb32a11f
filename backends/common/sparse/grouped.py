"""Launchers of grouped sparse convolution.

Here a weight is (K, I, G, O), for K taps and G groups of I inputs and O outputs each. Narrow groups
run on the direct kernels of grouped.cpp and grouped.cu, and wide ones on the ungrouped GEMM.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_indices,
    as_portable,
    launch,
    register,
    working_dtype,
)
from cvops.backends.common.sparse.convolution import (
    as_rows,
    gradient_operands,
    multiply,
    weight_gradient,
)
from cvops.backends.common.sparse.plans import cached
from cvops.backends.common.sparse.rulebook import sort_by_tap_mask
from cvops.registry.tensors import widened

# Ordering the rows pays once a row's taps could gather this many bytes. A kernel with fewer taps is
# usually as wide as its stride, so that no two rows share an input.
_FEWEST_BYTES_TO_ORDER, _FEWEST_TAPS_TO_ORDER = 8000, 9
TUNE: dict[str, Any] = {
    "conv": {"max_lanes": 16, "warps": 8, "max_warp_rows": 32},
    "wgrad": {"max_lanes": 16, "waves": 1, "prefetches": True},
    "direct": None,
    "order": None,
}


def _is_narrow(rows: Tensor, weight: Tensor) -> bool:
    """Whether the direct kernels are the faster ones, and can take these groups."""
    taps, inputs, groups, outputs = weight.shape
    if TUNE["direct"] is not None:
        return TUNE["direct"]
    if inputs == 0:
        return False
    if rows.is_cpu:
        # The groups fill the SIMD lanes there, so wider groups need to be more.
        if min(inputs, outputs) == 1:
            return inputs == outputs or groups >= 8
        return inputs * outputs <= 16 and groups >= 32
    if inputs > 32 or len(rows) * taps > 2**30:
        return False
    return min(inputs, outputs) == 1 or inputs * outputs <= 2 * rows.itemsize


def _groups_last(rows: Tensor, groups: int) -> Tensor:
    """Returns rows (N, G * C) as (N, C, G), which the CPU's direct kernels read."""
    return rows.view(len(rows), groups, rows.shape[1] // groups).mT.contiguous()


def _row_lists(table: Tensor, in_rows: int) -> Tensor:
    """Returns the rulebook without its empty entries, as row_lists.cuh describes it."""

    def build() -> Tensor:
        lists = table.new_empty(size=(table.shape[0], table.shape[1] // 4 + 1, 4))
        launch("list_sparse_rows", table.contiguous(), lists, in_rows=in_rows)
        return lists

    return cached(table, ("row lists", in_rows), build)


def _order_by_locality(table: Tensor, rows: Tensor) -> Tensor | None:
    """Returns an order of the output rows in which neighbours are adjacent, if that pays."""
    (in_rows, channels), taps = rows.shape, table.shape[1]
    if TUNE["order"] is False or (
        TUNE["order"] is None
        and (
            taps < _FEWEST_TAPS_TO_ORDER or taps * channels * rows.itemsize < _FEWEST_BYTES_TO_ORDER
        )
    ):
        return None

    def build() -> Tensor:
        lists, order = _row_lists(table, in_rows), table.new_empty(table.shape[0])
        launch("order_sparse_rows_by_locality", lists, order, taps=taps, in_rows=in_rows)
        return order

    return cached(table, ("order by locality", in_rows), build)


def _bundles(weight: Tensor, channels: int) -> Iterator[tuple[slice, ...]]:
    """Yields runs of groups that one GEMM takes together, with their input and output channels."""
    _, inputs, groups, outputs = weight.shape
    size = max(channels // max(inputs, outputs, 1), 1)
    for first in range(0, groups, size):
        last = min(first + size, groups)
        yield tuple(slice(first * x, last * x) for x in (1, inputs, outputs))


def _block_diagonal(weight: Tensor) -> Tensor:
    taps, inputs, groups, outputs = weight.shape
    matrices = weight.new_zeros(taps, groups, inputs, groups, outputs)
    matrices.diagonal(0, 1, 3).copy_(weight.mT)
    return matrices.view(taps, groups * inputs, groups * outputs)


def _multiply(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool = False,
    owners: Tensor | None = None,
    indices: Tensor | None = None,
    expected_indices: Tensor | None = None,
) -> Tensor:
    """Does for groups what `multiply` of convolution.py does."""
    _, _, groups, outputs = weight.shape
    if not _is_narrow(rows, weight):
        order = None if rows.is_cpu else sort_by_tap_mask(table)

        def in_bundles(channels: int) -> Tensor:
            parts = [
                multiply(
                    as_rows(rows[:, sources]),
                    _block_diagonal(weight[:, :, run]),
                    bias if bias is None else bias[targets],
                    table,
                    order,
                    mirrored=mirrored,
                    owners=owners,
                    indices=indices,
                    expected_indices=expected_indices,
                )
                for run, sources, targets in _bundles(weight, channels)
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

        output = in_bundles(64 if rows.is_cpu else 128)
        # The zeros between the blocks spread one group's infinity or NaN to the others.
        return in_bundles(1) if rows.is_cpu and output.sum().isnan() else output
    output = new_output(rows, (len(table), groups * outputs))
    bias = bias if bias is None else as_portable(bias)
    if indices is not None and expected_indices is not None:
        indices, expected_indices = as_indices(indices), as_indices(expected_indices)
        if rows.is_cpu and (indices != expected_indices).any():
            return output.fill_(torch.nan)
    if rows.is_cpu:
        weight = widened(weight).permute(0, 3, 1, 2).contiguous()
        operands = _groups_last(rows, groups), weight, bias, table.contiguous()
        launch("sparse_grouped_conv", *operands, output, is_mirrored=mirrored)
        return output
    launch(
        "sparse_grouped_conv",
        *(rows, weight, bias, _row_lists(table, len(rows)), _order_by_locality(table, rows)),
        *(owners, indices, expected_indices, output),
        is_mirrored=mirrored,
    )
    return output


def _parameter_gradients(
    rows: Tensor, upstream: Tensor, table: Tensor, weight: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the weight's gradient, and the bias's if it is wanted and comes at no cost."""
    taps, inputs, groups, outputs = weight.shape
    gradient = new_output(upstream, (taps, inputs, groups * outputs))
    by_group = gradient.view(weight.shape)
    if not gradient.numel():
        return gradient, None
    if not _is_narrow(rows, weight):
        for run, sources, targets in _bundles(weight, 64 if rows.is_cpu else 128):
            size = run.stop - run.start
            like = weight.new_empty(0, size * inputs, size * outputs)
            operands = as_rows(rows[:, sources]), as_rows(upstream[:, targets])
            matrices = weight_gradient(*operands, table, like)
            by_group[:, :, run] = (
                matrices.view(taps, size, inputs, size, outputs).diagonal(0, 1, 3).mT
            )
        return gradient, None
    if rows.is_cpu:
        sums = new_output(upstream, (taps, outputs, inputs, groups))
        operands = _groups_last(rows, groups), _groups_last(upstream, groups)
        launch("sparse_grouped_weight_gradient", *operands, table, sums)
        by_group.copy_(sums.permute(0, 2, 3, 1))
        return gradient, None
    grad_bias = upstream.new_empty(groups * outputs) if has_bias else None
    order = _order_by_locality(table, rows)
    launch(
        "sparse_grouped_weight_gradient",
        *(rows, upstream, table, order, by_group, grad_bias),
    )
    return gradient, grad_bias


def _by_group(weight: Tensor, groups: int) -> Tensor:
    return weight.unflatten(2, (groups, weight.shape[2] // groups))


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
    operands = as_rows(features), _by_group(weight, groups), bias, table
    output = _multiply(*operands, indices=indices, expected_indices=expected_indices)
    return output if output.dtype is features.dtype else output.to(features.dtype)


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
    upstream, table, weight = as_rows(grad), table.contiguous(), _by_group(weight, groups)
    if needs[1]:
        operands = as_rows(features), upstream, table, weight
        grad_weight, grad_bias = _parameter_gradients(*operands, needs[2])
    if needs[0]:
        upstream, table, owners = gradient_operands(upstream, features, table, symmetric, owners)
        grad_features = _multiply(upstream, weight.transpose(1, 3), None, table, symmetric, owners)
    if needs[2] and grad_bias is None:
        grad_bias = grad.sum(0, dtype=working_dtype(grad))
    return [grad_features, grad_weight, grad_bias]


def _double_backward(
    *,
    cotangents: Sequence[Any],
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    groups: int,
    symmetric: bool,
    owners: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None] | None:
    """The op is linear in the features and in the weight, so a cotangent stands in for each."""
    features_cotangent, weight_cotangent, bias_cotangent = cotangents
    if grad.itemsize == 2:  # Decline, as 16-bit terms would be rounded before they are added.
        return None
    gradients = _backward(
        grad=grad,
        features=features if features_cotangent is None else features_cotangent,
        weight=weight if weight_cotangent is None else weight_cotangent,
        table=table,
        groups=groups,
        symmetric=symmetric,
        owners=owners,
        needs=(
            needs[1] and weight_cotangent is not None,
            needs[2] and features_cotangent is not None,
            False,
        ),
    )
    if not needs[0]:
        return [None, *gradients]
    total = grad.new_zeros(grad.shape)
    for rows, matrices in (features_cotangent, weight), (features, weight_cotangent):
        if rows is not None and matrices is not None:
            total += _convolve(rows, matrices, None, table, groups, symmetric)
    return [total if bias_cotangent is None else total + bias_cotangent, *gradients]


register("sparse_grouped_conv", _convolve, _backward, double_backward=_double_backward)
