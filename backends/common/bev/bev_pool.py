"""Registers the plans of bird's-eye pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cvops.backends.common.core.native import planned, register

_MAX_AXES = 8
_gradients = planned("bev_pool_backward")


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
    indices = feature_indices, depth_indices, cell_indices
    return list(_gradients(grad, features, depth, *indices, *needs))


def _refuse(features: Tensor, depth: Tensor, feature_indices: Tensor, *_: Any) -> str | None:
    # `max` would make a compiled graph depend on which of these is the largest.
    counts = math.prod(features.shape[:-1]), depth.numel(), feature_indices.shape[0]
    if any(count >= 2**31 - 1 for count in counts):
        return "it takes fewer than 2^31 - 1 points, depth scores and rows of features"
    if features.dim() > _MAX_AXES or depth.dim() > _MAX_AXES:
        return "it takes at most 8 axes"
    return None


register("bev_pool", planned("bev_pool"), _backward, _refuse)
