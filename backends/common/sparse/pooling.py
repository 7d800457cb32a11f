"""Launchers of sparse max pooling over a rulebook."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from torch import Tensor

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import as_portable, launch, register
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


for _op, _floor in ("sparse_maximum", -math.inf), ("sparse_max_pool", 0.0):
    register(_op, partial(_forward, _floor), partial(_backward, _floor))
