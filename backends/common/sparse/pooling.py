"""Launchers of sparse max, sum and mean pooling over a rulebook."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_portable,
    double_backward_of_linear,
    launch,
    register,
)
from cvops.backends.common.sparse.rulebook import reverse_rulebook


def _maxima(floor: float, rows: Tensor, table: Tensor) -> Tensor:
    maxima = new_output(rows, (len(table), rows.shape[1]))
    launch("sparse_max_pool", rows, table.contiguous(), None, None, maxima, floor=floor)
    return maxima


def _forward(floor: float, features: Tensor, table: Tensor) -> Tensor:
    return _maxima(floor, as_portable(features), table).to(features.dtype)


def _backward(floor: float, grad: Tensor, features: Tensor, table: Tensor, _: Any) -> list[Tensor]:
    rows = as_portable(features)
    gradient = new_output(rows, rows.shape)
    operands = reverse_rulebook(table, rows), _maxima(floor, rows, table), as_portable(grad)
    launch("sparse_max_pool", rows, *operands, gradient, floor=floor)
    return [gradient]


def _sums(features: Tensor, table: Tensor, mean: bool) -> Tensor:
    rows = as_portable(features)
    sums = new_output(rows, (len(table), rows.shape[1]))
    launch("sparse_sum_pool", rows, table.contiguous(), None, sums, mean=mean)
    return sums.to(features.dtype)


def _sums_backward(
    grad: Tensor, features: Tensor, table: Tensor, mean: bool, _: Any
) -> list[Tensor]:
    rows, table = as_portable(grad), table.contiguous()
    gradient = new_output(rows, features.shape)
    launch("sparse_sum_pool", rows, table, reverse_rulebook(table, gradient), gradient, mean=mean)
    return [gradient]


register("sparse_sum_pool", _sums, _sums_backward, double_backward=double_backward_of_linear(_sums))
for _op, _floor in ("sparse_maximum", -math.inf), ("sparse_max_pool", 0.0):
    register(_op, partial(_forward, _floor), partial(_backward, _floor))
