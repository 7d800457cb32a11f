"""Everything that `pointops` exports. All but its searches are gathers and sums of rows."""

from __future__ import annotations

import torch
from torch import Tensor

import cvops
from cvops.compat._adapters.points.pointops.searches import (
    ball_query,
    farthest_point_sampling,
    knn_query,
    random_ball_query,
    rows_at,
)

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "ball_query",
    "ball_query_and_group",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]


def _at_least_float32(features: Tensor) -> Tensor:
    """The original joins its features to float32 zeros, so it widens those of autocast."""
    return features.to(torch.promote_types(features.dtype, torch.float32))


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    grouped = rows_at(_at_least_float32(feat), idx)
    if not with_xyz:
        return grouped
    relative = rows_at(_at_least_float32(xyz), idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([relative * (idx >= 0)[..., None], grouped], 2)


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    return rows_at(input, idx)


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """An empty slot adds nothing, where the original reads the last row of another cloud."""
    idx, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = 1 / (distances + 1e-8)
    weights = weights / weights.sum(1, keepdim=True)
    return (rows_at(_at_least_float32(feat), idx) * weights[..., None]).sum(1)


interpolation2 = interpolation


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    return input1[:, None] - rows_at(input2, idx)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    shared = torch.arange(input.shape[1], device=input.device) % weight.shape[2]
    return ((rows_at(input, idx) + position) * weight[..., shared]).sum(1)


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """The original gives `weight` no gradient, so an optimiser leaves it as it is."""
    return (rows_at(query, index_target) * rows_at(key, index_refer) * weight.detach()).sum(2)


def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    terms = weight[..., None] * rows_at(value, index_refer)
    return cvops.scatter_reduce(terms, index_target, "sum", len(value))


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None:
            raise AssertionError("knn_query_and_group needs idx, or nsample and offset")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def ball_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    max_radio: float | None = None,
    min_radio: float = 0,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    if idx is None:
        if nsample is None or offset is None or max_radio is None:
            raise AssertionError("ball_query_and_group needs idx, or nsample, offset and max_radio")
        idx, _ = ball_query(nsample, max_radio, min_radio, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor | None,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor | None,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes every (dilation + 1)-th neighbour, or spreads its picks over a smaller cloud."""
    new_xyz = xyz if new_xyz is None else new_xyz
    new_offset = offset if new_offset is None else new_offset
    if idx is None:
        span = 1 + (nsample - 1) * (dilation + 1)
        nearest, _ = knn_query(span, xyz, offset, new_xyz, new_offset)
        # The original computes its steps in float64, and as a dilation, which rounds them.
        dilations = [
            dilation if size >= span else (max(size, 1) - 1) / max(nsample - 1, 1) - 1
            for size in _sizes(offset).tolist()
        ]
        ranks = [[int((each + 1) * slot) for slot in range(nsample)] for each in dilations]
        idx = nearest.gather(1, torch.tensor(ranks, device=xyz.device)[offset2batch(new_offset)])
    return (grouping(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def _sizes(offset: Tensor) -> Tensor:
    return offset.long().diff(prepend=offset.new_zeros(1, dtype=torch.int64))


def offset2batch(offset: Tensor) -> Tensor:
    return torch.repeat_interleave(_sizes(offset))


def batch2offset(batch: Tensor) -> Tensor:
    return batch.bincount().cumsum(0).int()
