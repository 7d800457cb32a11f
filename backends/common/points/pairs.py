"""Registers the paired distances, through which the chamfer distance is differentiated."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.common.core.native import (
    as_dense,
    as_indices,
    launch,
    planned,
    register,
    working_dtype,
)
from cvops.backends.common.points.rows import sum_rows


def _backward(
    grad: Tensor, queries: Tensor, points: Tensor, indices: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    *clouds, grad = (as_dense(x, working_dtype(queries)) for x in (queries, points, grad))
    gradient, rows = grad.new_empty(queries.shape), grad.new_empty(grad.numel(), dtype=torch.int64)
    launch("paired_distances", *clouds, as_indices(indices), grad, gradient, rows)
    if not needs[1]:
        return [gradient, None]
    sums = sum_rows(gradient.flatten(0, 1), rows, len(points) * points.shape[1])
    return [gradient, sums.neg_().view(points.shape)]


register("paired_distances", planned("paired_distances"), _backward)
