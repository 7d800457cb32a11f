"""The launchers of bird's-eye pooling. README.md describes the kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, are_deterministic_algorithms_enabled

from cvops.backends.common.core.memory import new_output
from cvops.backends.common.core.native import (
    as_dense,
    as_indices,
    as_portable,
    launch,
    register,
    working_dtype,
)
from cvops.backends.common.points.rows import scatter_reduce


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _as_scores(depth: Tensor, features: Tensor) -> Tensor:
    return as_dense(depth, working_dtype(features)).view(-1)


def _forward(
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
) -> Tensor:
    rows = _as_rows(as_portable(features))
    indices = map(as_indices, (feature_indices, depth_indices, cell_indices))
    output = new_output(rows, (num_cells, rows.shape[1]))
    operands = rows, _as_scores(depth, rows), *indices, output
    fixed_order = are_deterministic_algorithms_enabled()
    launch("bev_pool_sums", *operands, transposed=False, fixed_order=fixed_order)
    return as_dense(output, features.dtype)


def _backward(
    grad: Tensor,
    features: Tensor,
    depth: Tensor,
    feature_indices: Tensor,
    depth_indices: Tensor,
    cell_indices: Tensor,
    num_cells: int,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    grad, grad_features, grad_depth = as_portable(grad), None, None
    pixels, scores, cells = map(as_indices, (feature_indices, depth_indices, cell_indices))
    if needs[0]:
        grad_features = new_output(grad, features.shape)
        operands = grad, _as_scores(depth, grad), pixels, scores, cells, _as_rows(grad_features)
        launch("bev_pool_sums", *operands, transposed=True, fixed_order=True)
    if needs[1]:
        dots = grad.new_empty(size=(len(cells), 1), dtype=working_dtype(grad))
        launch("bev_pool_dots", _as_rows(as_portable(features)), grad, pixels, cells, dots)
        grad_depth = scatter_reduce(dots, scores, depth.numel(), None, "sum").view(depth.shape)
    return [grad_features, grad_depth]


def _refuse(features: Tensor, depth: Tensor, feature_indices: Tensor, *_: Any) -> str | None:
    # `max` would make a compiled graph depend on which of these is the largest.
    counts = math.prod(features.shape[:-1]), depth.numel(), feature_indices.shape[0]
    if any(count >= 2**31 - 1 for count in counts):
        return "it takes fewer than 2^31 - 1 points, depth scores and rows of features"
    return None


register("bev_pool", _forward, _backward, _refuse)
