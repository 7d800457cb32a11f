"""Launchers of grouped sparse convolution on the CPU.

Here a weight is (K, I, G, O), for G groups of I inputs and O outputs each. Narrow groups run on the
direct kernels. Wide ones run on the ungrouped layers' GEMM, in bundles of a few groups whose
matrices make one block-diagonal matrix.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch, working_dtype
from cvops.backends.common.sparse.convolution import (
    as_rows,
    double_backward_of,
    gradient_operands,
    multiply_on_cpu,
    weight_gradient,
)
from cvops.backends.cpu import backend
from cvops.registry.tensors import widened

_BUNDLE_CHANNELS = 64


def _by_group(weight: Tensor, groups: int) -> Tensor:
    return widened(weight).unflatten(2, (groups, weight.shape[2] // groups))


def _is_narrow(weight: Tensor) -> bool:
    """Whether the direct kernels are faster. Their SIMD lanes run along the groups."""
    _, inputs, groups, outputs = weight.shape
    if min(inputs, outputs) == 1:
        return inputs == outputs or groups >= 8
    return 0 < inputs * outputs <= 16 and groups >= 32


def _groups_last(rows: Tensor, groups: int) -> Tensor:
    """Returns rows (N, G * C) as (N, C, G), which the direct kernels read."""
    return rows.view(len(rows), groups, rows.shape[1] // groups).mT.contiguous()


def _bundles(weight: Tensor, channels: int) -> Iterator[tuple[slice, ...]]:
    """Yields the groups of each bundle, and their input and output channels."""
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
    rows: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor, mirrored: bool
) -> Tensor:
    _, _, groups, outputs = weight.shape
    if _is_narrow(weight):
        output = new_output(rows, (len(table), groups * outputs))
        operands = _groups_last(rows, groups), weight.permute(0, 3, 1, 2).contiguous(), bias, table
        launch("sparse_grouped_conv", *operands, output, is_mirrored=mirrored)
        return output

    def in_bundles(channels: int) -> Tensor:
        parts = [
            multiply_on_cpu(
                rows[:, sources].contiguous(),
                _block_diagonal(weight[:, :, bundle]),
                table,
                shifts=bias if bias is None else bias[targets],
                mirrored=mirrored,
            )
            for bundle, sources, targets in _bundles(weight, channels)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    # The zeros between the blocks would spread one group's infinity or NaN to the others.
    output = in_bundles(_BUNDLE_CHANNELS)
    return in_bundles(1) if output.sum().isnan() else output


def _weight_gradient(rows: Tensor, upstream: Tensor, table: Tensor, weight: Tensor) -> Tensor:
    taps, inputs, groups, outputs = weight.shape
    gradient = new_output(rows, (taps, inputs, groups * outputs))
    by_group = gradient.view(weight.shape)
    if _is_narrow(weight):
        sums = new_output(rows, (taps, outputs, inputs, groups))
        operands = _groups_last(rows, groups), _groups_last(upstream, groups), table
        launch("sparse_grouped_weight_gradient", *operands, sums)
        by_group.copy_(sums.permute(0, 2, 3, 1))
        return gradient
    for bundle, sources, targets in _bundles(weight, _BUNDLE_CHANNELS):
        size = bundle.stop - bundle.start
        operands = rows[:, sources].contiguous(), upstream[:, targets].contiguous(), table
        matrices = weight_gradient(*operands, rows.new_empty(0, size * inputs, size * outputs))
        by_group[:, :, bundle] = (
            matrices.view(taps, size, inputs, size, outputs).diagonal(0, 1, 3).mT
        )
    return gradient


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
    if indices is not None and expected_indices is not None and (indices != expected_indices).any():
        return features.new_full((len(table), weight.shape[2]), torch.nan)
    operands = (
        as_rows(features),
        _by_group(weight, groups),
        bias if bias is None else as_portable(bias),
    )
    return _multiply(*operands, table.contiguous(), False).to(features.dtype)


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
    gradients: list[Tensor | None] = [None, None, None]
    upstream, table, weight = as_rows(grad), table.contiguous(), _by_group(weight, groups)
    if needs[1]:
        gradients[1] = _weight_gradient(as_rows(features), upstream, table, weight)
    if needs[0]:
        rows, reverse, _ = gradient_operands(upstream, features, table, symmetric, owners)
        gradients[0] = _multiply(rows, weight.transpose(1, 3), None, reverse, symmetric)
    if needs[2]:
        gradients[2] = grad.sum(0, dtype=working_dtype(grad))
    return gradients


backend.register(
    "sparse_grouped_conv",
    _convolve,
    _backward,
    double_backward=double_backward_of(_convolve, _backward),
)
