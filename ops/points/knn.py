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


# Indices and squared distances, (B, M, k), nearest first. A spare slot has 0 and infinity.
nearest = Operator(
    "knn",
    "Tensor points, Tensor queries, SymInt k",
    differentiable=(),
    check=_check,
    output=_neighbours,
    returns="(Tensor, Tensor)",
)


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """The k points nearest to each centre, nearest first; of equals, the lower index.

    Args:
        k: any number from 1. If too few points are at a finite distance, the last slots are 0.
        xyz: (B, N, C), with any number of columns.
        center_xyz: (B, M, C). Defaults to xyz.
        transposed: whether the two are (B, C, N) and (B, C, M).

    Returns:
        (B, k, M) int32.

    Example:
        >>> knn(2, torch.tensor([[[0.0], [3], [1]]]))
        tensor([[[0, 1, 2],
                 [2, 2, 0]]], dtype=torch.int32)
    """
    centres = xyz if center_xyz is None else center_xyz
    if transposed:
        xyz, centres = xyz.mT, centres.mT
    return nearest(xyz, centres, k)[0].mT.clone(memory_format=torch.contiguous_format)


KNN = function_form(knn)
