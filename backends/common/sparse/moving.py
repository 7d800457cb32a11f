"""The launchers of the ops that move features by tables of pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_aligned,
    as_indices,
    as_portable,
    double_backward_of_linear,
    launch,
    register,
    working_dtype,
)
from cvops.backends.common.sparse.tables import order_of, reversed_table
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
    mirrored: bool = False,
    busy_share: float = 1,
) -> Tensor:
    """`busy_share` guesses how much of `order` names rows."""
    output, table = new_output(rows, (len(table), weight.shape[2])), table.contiguous()
    bias = bias if bias is None else as_portable(bias)
    if rows.is_cpu:
        launch("sparse_conv", rows, widened(weight), bias, table, output, mirrored=mirrored)
    else:
        order = order if order is None else order.contiguous()
        launch(
            "sparse_conv",
            rows,
            weight,
            bias,
            table,
            order,
            output,
            mirrored=mirrored,
            busy_share=busy_share,
        )
    return output


def convolve(
    features: Tensor, weight: Tensor, bias: Any, table: Tensor, order: Any, _: bool
) -> Tensor:
    output = multiply(as_rows(features), weight, bias, table, order)
    return output if output.dtype is features.dtype else output.to(features.dtype)


def convolution_backward(
    grad: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    order: Tensor | None,
    symmetric: bool,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None, None, None]
    upstream, table = as_rows(grad), table.contiguous()
    if needs[1]:  # first, so that its scratch is gone before the features' gradient comes
        gradients[1] = new_output(upstream, weight.shape)
        launch("sparse_weight_gradient", as_rows(features), upstream, table, gradients[1])
    if needs[0]:
        if not symmetric:
            table = reversed_table(table, features)
            order = order_of(table) if order is not None and table.is_cuda else None
        gradients[0] = multiply(upstream, weight.mT, None, table, order, symmetric)
    if needs[2]:
        gradients[2] = grad.sum(0, dtype=working_dtype(grad))
    return gradients


def _convolution_double_backward(
    cotangents: Sequence[Any], grad: Tensor, features: Tensor, weight: Tensor, bias: Any, *rest: Any
) -> list[Tensor | None] | None:
    """It is linear in the features and in the weight, so each cotangent takes the place of one."""
    (of_features, of_weight, of_bias), (table, order, symmetric, needs) = cotangents, rest
    pairs = table, order, symmetric
    if grad.itemsize == 2:  # whose terms would be rounded before they are added
        return None
    wanted = needs[1] and of_weight is not None, needs[2] and of_features is not None, False
    rows = features if of_features is None else of_features
    matrices = weight if of_weight is None else of_weight
    gradients = convolution_backward(grad, rows, matrices, None, *pairs, wanted)
    if not needs[0]:
        return [None, *gradients]
    total = grad.new_zeros(grad.shape)
    for rows, matrices in (of_features, weight), (features, of_weight):
        if rows is not None and matrices is not None:
            total += convolve(rows, matrices, None, *pairs)
    return [total if of_bias is None else total + of_bias, *gradients]


def _maxima(rows: Tensor, table: Tensor) -> Tensor:
    maxima = new_output(rows, (len(table), rows.shape[1]))
    launch("sparse_max_pool", rows, table.contiguous(), None, None, maxima)
    return maxima


def _pool_backward(grad: Tensor, features: Tensor, table: Tensor, _: Any) -> list[Tensor]:
    rows = as_portable(features)
    gradient = new_output(rows, rows.shape)
    operands = reversed_table(table, rows), _maxima(rows, table), as_portable(grad)
    launch("sparse_max_pool", rows, *operands, gradient)
    return [gradient]


def _copy_cells(rows: Tensor, grid: Tensor, backward: bool, indices: Tensor, *layout: Any) -> None:
    batch, shape, channels_first = layout
    sides = rows.shape[1], math.prod(shape)
    cells = grid.reshape(batch, *sides) if channels_first else grid.reshape(batch, *sides[::-1]).mT
    launch(
        "sparse_to_dense",
        rows,
        as_indices(indices),
        cells,
        backward=backward,
        batch=batch,
        shape=shape,
    )


def _to_dense(
    features: Tensor, indices: Tensor, batch: int, shape: Sequence[int], first: bool
) -> Tensor:
    channels = features.shape[1]
    grid = new_output(features, (batch, channels, *shape) if first else (batch, *shape, channels))
    _copy_cells(features.contiguous(), grid, False, indices, batch, shape, first)
    return grid


def _from_dense(grad: Tensor, features: Tensor, *rest: Any) -> list[Tensor]:
    rows = new_output(features, features.shape)
    _copy_cells(rows, grad, True, *rest[:-1])
    return [rows]


register(
    "sparse_conv", convolve, convolution_backward, double_backward=_convolution_double_backward
)
register(
    "sparse_max_pool", lambda x, table: _maxima(as_portable(x), table).to(x.dtype), _pool_backward
)
register(
    "sparse_to_dense", _to_dense, _from_dense, double_backward=double_backward_of_linear(_to_dense)
)
