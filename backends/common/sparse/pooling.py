"""Launchers of sparse max, sum and mean pooling over a rulebook."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_portable,
    double_backward_of_linear,
    launch,
    planned,
    register,
)
from cvops.backends.common.sparse.rulebook import reverse_rulebook

_sums = planned("sparse_sum_pool")


def _maxima_backward(
    forward: Callable[..., Tensor], grad: Tensor, features: Tensor, table: Tensor, _: Any
) -> list[Tensor]:
    rows = as_portable(features)
    gradient = new_output(rows, rows.shape)
    operands = reverse_rulebook(table, rows), forward(rows, table), as_portable(grad)
    launch("sparse_max_pool", rows, *operands, gradient, floor=0.0)  # It reads no floor.
    return [gradient]


def _sums_backward(
    grad: Tensor, features: Tensor, table: Tensor, mean: bool, _: Any
) -> list[Tensor]:
    rows, table = as_portable(grad), table.contiguous()
    gradient = new_output(rows, features.shape)
    launch("sparse_sum_pool", rows, table, reverse_rulebook(table, gradient), gradient, mean=mean)
    return [gradient]


register("sparse_sum_pool", _sums, _sums_backward, double_backward=double_backward_of_linear(_sums))
for _op in "sparse_maximum", "sparse_max_pool":
    register(_op, planned(_op), partial(_maxima_backward, planned(_op)))
