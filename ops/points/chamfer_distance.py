"""Each point's distance to the nearest of another set (Fan et al., 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._clouds import across_clouds
from cvops.ops.points._rows import gather_rows
from cvops.ops.points.knn import nearest
from cvops.registry.tensors import widened

__all__ = ["chamfer_distance"]


def _one_way(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    indices, squares = nearest(points, queries, 1)
    is_found = squares.isfinite()
    found = gather_rows(points.flatten(0, 1), across_clouds(indices, points.shape[1]))
    differences = torch.where(is_found, queries - found.view(queries.shape), 0)
    distances = torch.where(is_found[..., 0], differences.square().sum(2), torch.inf)
    return distances, indices.squeeze(2)


def chamfer_distance(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Between sets (B, N, C) and (B, M, C), with any number of columns.

    Returns:
        Each point's squared distance to the nearest of the other set, (B, N) and (B, M), with
        gradients to both sets; and that point's int32 index, the lowest of equals. With none at a
        finite distance they are infinity and 0, with no gradient.

    Example:
        >>> chamfer_distance(torch.zeros(1, 1, 2), torch.tensor([[[3.0, 4], [1, 0]]]))[:2]
        (tensor([[1.]]), tensor([[25.,  1.]]))
    """
    first, second = widened(xyz1), widened(xyz2)
    (there, indices1), (back, indices2) = _one_way(first, second), _one_way(second, first)
    return there.to(xyz1.dtype), back.to(xyz1.dtype), indices1, indices2


ChamferDistanceFunction = function_form(chamfer_distance)
