"""Each point's distance to the nearest of another set (Fan et al., 2017)."""

from __future__ import annotations

from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points._clouds import check_cloud
from cvops.ops.points.knn import nearest
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, check_tensor
from cvops.registry.tensors import common_dtype, reshaped

__all__ = ["chamfer_distance"]


def _check(queries: Tensor, points: Tensor, indices: Tensor) -> None:
    batch, count, columns = check_cloud("queries", queries)
    check_tensor("points", points, FLOAT_DTYPES, "B, N, C", batch, None, columns)
    check_tensor("indices", indices, INTEGER_DTYPES, "B, M", batch, count)


# Squared, from each query to the point that it names. If there is no such point, or the square is
# not finite, it is infinity with no gradient. But a query that is not finite has a gradient of NaN,
# and with a NaN coordinate a distance of NaN.
paired_distances = Operator(
    "paired_distances",
    "Tensor queries, Tensor points, Tensor indices",
    differentiable=("queries", "points"),
    check=_check,
    output=lambda queries, _, indices: queries.new_empty(indices.shape),
)


def _one_way(queries: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    indices = reshaped(nearest(points, queries, 1)[0], queries.shape[:2])
    return paired_distances(queries, points, indices), indices


def chamfer_distance(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Between sets (B, N, C) and (B, M, C), with any number of columns.

    Returns:
        Each point's squared distance to the nearest of the other set, (B, N) and (B, M), with
        gradients to both sets; and that point's int32 index, the lowest of equals. With none at a
        finite distance they are infinity and 0, with no gradient. A point that is not finite is
        nobody's nearest. Its gradient is NaN, and so is its distance if it has a NaN.

    Example:
        >>> import torch
        >>> chamfer_distance(torch.zeros(1, 1, 2), torch.tensor([[[3.0, 4], [1, 0]]]))[:2]
        (tensor([[1.]]), tensor([[25.,  1.]]))
    """
    check_cloud("chamfer_distance: xyz1", xyz1)
    check_cloud("chamfer_distance: xyz2", xyz2)
    first, second = (x.to(common_dtype(xyz1, xyz2)) for x in (xyz1, xyz2))
    (there, indices1), (back, indices2) = _one_way(first, second), _one_way(second, first)
    return there.to(xyz1.dtype), back.to(xyz1.dtype), indices1, indices2


ChamferDistanceFunction = function_form(chamfer_distance)
