"""The average and global pooling that cvops' and spconv's layers share."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cvops.ops.points._rows import gather_rows, reduce_rows
from cvops.ops.segments.reduce import scatter_reduce
from cvops.ops.sparse._layers import MaxPool
from cvops.ops.sparse._pairs import Pairs, Sites, can_compare, of_owners
from cvops.ops.sparse._sum_pool import sparse_sum_pool
from cvops.ops.sparse._tables import check_coordinates, check_sites
from cvops.registry.tensors import widened


class AvgPool(MaxPool):
    """It pairs sites as max pooling does, and takes the mean of the rows under each window."""

    def _pool(self, pairs: Pairs, features: Tensor) -> Tensor:
        owners = pairs.owners
        if owners is None:
            return sparse_sum_pool(features, pairs.table, True)
        # Rows may share a site, and each of them counts. A column of ones is summed with them.
        by_site = reduce_rows(F.pad(widened(features), (0, 1), value=1), owners, owners, "sum")
        table = of_owners(pairs.table, owners) if pairs.is_submanifold else pairs.table
        sums = sparse_sum_pool(by_site, table, False)
        means = (sums[:, :-1] / sums[:, -1:].clamp(min=1)).to(features.dtype)
        return gather_rows(means, owners) if pairs.is_submanifold else means


def pool_scenes(x: Any, reduce: str) -> Tensor:
    """Reduces all the rows of each scene, and returns (batch_size, C)."""
    sites = Sites.of(x.indices, x.batch_size, x.spatial_shape)
    if x.features.dim() != 2 or x.features.shape[0] != x.indices.shape[0]:
        raise ValueError(
            f"global pooling got features {tuple(x.features.shape)} and indices "
            f"{tuple(x.indices.shape)}; expected (N, C) and as many rows in both"
        )
    scenes = sites.indices[:, 0]
    if can_compare(scenes):
        check_sites(*sites)
        check_coordinates(*sites)
    else:
        # The reduction would drop a row of scene -1. One that is further out gives NaN.
        scenes = torch.where(scenes < 0, sites.batch_size, scenes)
    return scatter_reduce(x.features, scenes, reduce, sites.batch_size)
