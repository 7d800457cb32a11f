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


# Returns the squared distance from each query to the point that its index names. If there is no
# such point, or the square is not finite, the result is infinity and has no gradient. The exception
# is a query that is not finite: its gradient is NaN, and so is its distance if it has a NaN
# coordinate.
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
    """Finds each point's squared distance to the nearest point of the other set, both ways.

    A point with no partner at a finite distance gets infinity and the index 0, with no gradient. A
    point that is not finite is never chosen as a partner. Its own gradient is NaN, and so is its
    distance if it has a NaN coordinate.

    Args:
        xyz1: (B, N, C), with any number of coordinates C.
        xyz2: (B, M, C).

    Returns:
        The squared distances (B, N) and (B, M), with gradients to both sets, and then the nearest
        points' int32 indices (B, N) and (B, M). A tie goes to the lowest index.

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
