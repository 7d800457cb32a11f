"""The differentiable half of the Chamfer distance, given each point's nearest neighbour."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._nan import nan_where
from cvops.backends.python.points.gathering import gather_points
from cvops.registry.tensors import widened


def _distances(queries: Tensor, points: Tensor, indices: Tensor) -> Tensor:
    wide_queries = widened(queries)
    nearest = gather_points(points.transpose(1, 2), indices).transpose(1, 2)
    differences = wide_queries - nearest.to(wide_queries.dtype)
    is_found = differences.detach().square().sum(2) < torch.inf
    is_found = is_found & (indices >= 0) & (indices.long() < points.shape[1])
    squares = torch.where(is_found[..., None], differences, 0).square().sum(2)
    squares = torch.where(is_found, squares, torch.inf)
    nans = nan_where(~wide_queries.isfinite().all(2), wide_queries)
    squares = squares + torch.where(
        wide_queries.isinf().any(2) & ~wide_queries.isnan().any(2), 0, nans
    )
    return squares.to(queries.dtype).contiguous()


backend.register("paired_distances", _distances)
