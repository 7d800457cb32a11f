"""Exact nearest neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._clouds import MAX_COUNT, check_cloud
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_range, check_tensor
from cvops.registry.tensors import common_dtype

__all__ = ["knn"]


@asserted
def _check(points: Tensor, queries: Tensor, k: int) -> None:
    batch, _, columns = check_cloud("points", points)
    check_tensor("queries", queries, FLOAT_DTYPES, "B, M, C", batch, None, columns)
    check_range("k", k, 1, MAX_COUNT)


def _neighbours(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape, dtype = (*queries.shape[:2], k), common_dtype(points, queries)
    return points.new_empty(shape, dtype=torch.int32), points.new_empty(shape, dtype=dtype)


# Returns the indices and the squared distances, each (B, M, k), nearest first. If there are too few
# points, the remaining entries have the index 0 and an infinite distance.
nearest = Operator(
    "knn",
    "Tensor points, Tensor queries, SymInt k",
    differentiable=(),
    check=_check,
    output=_neighbours,
    returns="(Tensor, Tensor)",
)


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Finds the k points nearest to each centre, nearest first. A tie goes to the lower index.

    Args:
        k: the number of neighbours, at least 1. If too few points are at a finite distance, the
            remaining indices are 0.
        xyz: the points (B, N, C), with any number of coordinates C.
        center_xyz: the centres (B, M, C). It defaults to `xyz`.
        transposed: whether the two are (B, C, N) and (B, C, M) instead.

    Returns:
        The neighbours' indices, (B, k, M) int32.

    Example:
        >>> knn(2, torch.tensor([[[0.0], [3], [1]]]))
        tensor([[[0, 1, 2],
                 [2, 2, 0]]], dtype=torch.int32)
    """
    centres = xyz if center_xyz is None else center_xyz
    if transposed:
        xyz, centres = xyz.transpose(-1, -2), centres.transpose(-1, -2)
    return nearest(xyz, centres, k)[0].transpose(1, 2).clone(memory_format=torch.contiguous_format)


KNN = function_form(knn)
