"""The points within a radius (Qi et al., "PointNet++", 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.ops.core._arguments import function_form
from cvops.ops.points import _clouds
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, asserted, check_range, check_tensor

__all__ = ["ball_query"]


@asserted
def _check(
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None,
    center_xyz_batch_cnt: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> None:
    if xyz_batch_cnt is None and center_xyz_batch_cnt is None:
        batch, _, columns = _clouds.check_cloud("xyz", xyz)
        check_tensor("center_xyz", center_xyz, FLOAT_DTYPES, "B, M, C", batch, None, columns)
    else:
        batch = _clouds.check_counts("xyz_batch_cnt", xyz_batch_cnt)
        _clouds.check_counts("center_xyz_batch_cnt", center_xyz_batch_cnt, batch)
        count, columns = check_tensor("xyz", xyz, FLOAT_DTYPES, "N, C", None, None)
        check_tensor("center_xyz", center_xyz, FLOAT_DTYPES, "M, C", None, columns)
        _clouds.check_numbering("xyz", count)
    if not min_radius < max_radius:
        raise ValueError(f"min_radius is {min_radius}; expected less than max_radius={max_radius}")
    if max_radius <= 0:
        raise ValueError(f"max_radius is {max_radius}; expected a positive number")
    check_range("sample_num", sample_num, 1, _clouds.MAX_COUNT)


def _check_totals(
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None,
    center_xyz_batch_cnt: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> None:
    if xyz_batch_cnt is not None and center_xyz_batch_cnt is not None:
        _clouds.check_total("xyz_batch_cnt", xyz_batch_cnt, len(xyz))
        _clouds.check_total("center_xyz_batch_cnt", center_xyz_batch_cnt, len(center_xyz))


def _hits(*, xyz: Tensor, center_xyz: Tensor, sample_num: int) -> Tensor:
    return xyz.new_empty(*center_xyz.shape[:-1], sample_num, dtype=torch.int32)


operator = Operator(
    "ball_query",
    "Tensor xyz, Tensor center_xyz, Tensor? xyz_batch_cnt, Tensor? center_xyz_batch_cnt, "
    "float min_radius, float max_radius, SymInt sample_num",
    differentiable=(),
    check=_check,
    check_values=_check_totals,
    output=_hits,
)


def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Finds, for each centre, the first points in index order that lie within a radius of it.

    A point counts if `min_radius <= distance < max_radius`, or if its distance is exactly 0. Clouds
    of different sizes can be stacked: concatenate their rows and give both counts.

    Args:
        min_radius: the inner radius, usually 0.
        max_radius: the outer radius.
        sample_num: how many indices to return for each centre. If it has fewer neighbours, the
            first is repeated.
        xyz: the points (B, N, C), with any number of coordinates C, or (N, C) if stacked.
        center_xyz: the centres (B, M, C), or (M, C) if stacked.
        xyz_batch_cnt: (B,), the number of points in each stacked cloud.
        center_xyz_batch_cnt: (B,), the number of centres in each stacked cloud.

    Returns:
        int32 indices (B, M, sample_num), or (M, sample_num) if stacked, counted from the start of
        each cloud. A centre with no neighbour gets zeros. In the stacked form, its first index is
        -1.

    Example:
        >>> xyz = torch.tensor([[[0.0, 0], [3, 0], [1, 0]]])
        >>> ball_query(0, 1.5, 3, xyz, xyz[:, 2:])
        tensor([[[0, 2, 0]]], dtype=torch.int32)
    """
    counts = xyz_batch_cnt, center_xyz_batch_cnt
    return operator(xyz, center_xyz, *counts, min_radius, max_radius, sample_num)


BallQuery = function_form(ball_query)
