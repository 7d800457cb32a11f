from __future__ import annotations

import torch
from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._nan import nan_where
from cvops.backends.python.points.gathering import read_points
from cvops.registry.tensors import widened


def _distances(queries: Tensor, points: Tensor, indices: Tensor) -> Tensor:
    own = widened(queries)
    differences = own - read_points(points.transpose(1, 2), indices[..., None])[:, :, 0].to(
        own.dtype
    )
    is_found = differences.detach().square().sum(2) < torch.inf
    is_found = is_found & (indices >= 0) & (indices.long() < points.shape[1])
    squares = torch.where(is_found[..., None], differences, 0).square().sum(2)
    squares = torch.where(is_found, squares, torch.inf)
    spoilt = nan_where(~own.isfinite().all(2), own)
    squares = squares + torch.where(own.isinf().any(2) & ~own.isnan().any(2), 0, spoilt)
    return squares.to(queries.dtype).contiguous()


backend.register("paired_distances", _distances)
