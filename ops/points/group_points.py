"""Gathering each centre's neighbourhood (Qi et al., "PointNet++", 2017)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import describe, function_form, joined
from cvops.ops.points._clouds import check_cloud, check_counts, check_total
from cvops.ops.points._rows import gather_rows
from cvops.ops.points.ball_query import ball_query
from cvops.ops.points.gather_points import gather_points
from cvops.ops.points.knn import nearest
from cvops.registry import onnx
from cvops.registry.checks import FLOAT_DTYPES, INTEGER_DTYPES, AssertedValueError, check_tensor
from cvops.registry.tensors import can_read, reshaped

__all__ = ["GroupAll", "QueryAndGroup", "grouping_operation"]


@fx.wrap
def grouping_operation(
    features: Tensor,
    indices: Tensor,
    features_batch_cnt: Tensor | None = None,
    indices_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Gathers the features of the K neighbours of each of M centres.

    Clouds of different sizes can be stacked: concatenate their rows and give both counts.

    Args:
        features: (B, C, N), or (N, C) if stacked.
        indices: (B, M, K) integers in [0, N), or (M, K) if stacked. Stacked indices count from the
            start of their cloud, and one outside its cloud gives zeros.
        features_batch_cnt: (B,), the number of points in each stacked cloud.
        indices_batch_cnt: (B,), the number of centres in each stacked cloud.

    Returns:
        (B, C, M, K), or (M, C, K) if stacked.

    Example:
        >>> grouping_operation(torch.tensor([[[5.0, 6, 7]]]), torch.tensor([[[2, 0]]]))
        tensor([[[[7., 5.]]]])
    """
    if features_batch_cnt is not None or indices_batch_cnt is not None:
        return _stacked(features, indices, features_batch_cnt, indices_batch_cnt)
    check_tensor("indices", indices, INTEGER_DTYPES, "B, M, K", None, None, None)
    gathered = gather_points(features, indices.flatten(1))
    return reshaped(gathered, (*gathered.shape[:2], *indices.shape[1:]))


def stacked_rows(indices: Tensor, point_counts: Tensor, centre_counts: Tensor) -> Tensor:
    """Turns indices (M, K) within their clouds into rows of the batch, or -1 outside the cloud."""
    centres = torch.arange(indices.shape[0], device=indices.device)
    ends = centre_counts.long().cumsum(0)
    if onnx.is_exporting():  # ONNX has no binary search.
        cloud = (centres[:, None] >= ends).long().sum(1)
    else:
        cloud = torch.searchsorted(ends, centres, right=True)
    # A centre beyond the counts has no cloud.
    sizes = torch.cat([point_counts, point_counts.new_zeros(1)]).long()
    starts = sizes.cumsum(0) - sizes
    is_inside = (indices >= 0) & (indices < sizes[cloud, None])
    return torch.where(is_inside, indices + starts[cloud, None], -1)


def _stacked(features: Tensor, indices: Tensor, points: Any, centres: Any) -> Tensor:
    check_counts("indices_batch_cnt", centres, check_counts("features_batch_cnt", points))
    count, channels = check_tensor("features", features, FLOAT_DTYPES, "N, C", None, None)
    rows, neighbours = check_tensor("indices", indices, INTEGER_DTYPES, "M, K", None, None)
    if points.is_cpu and can_read(points):
        check_total("features_batch_cnt", points, count)
        check_total("indices_batch_cnt", centres, rows)
    global_rows = stacked_rows(indices, points, centres)
    gathered = gather_rows(features, global_rows.flatten()).view(rows, neighbours, channels)
    return gathered.transpose(1, 2).clone(memory_format=torch.contiguous_format)


@fx.wrap
def _resample_uniformly(indices: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts each group's distinct indices, pads it with random draws from them, and counts them."""
    ascending = indices.sort(2).values
    is_repeat = ascending.diff(dim=2, prepend=ascending[..., :1] - 1) == 0
    distinct = ascending.gather(2, is_repeat.byte().argsort(dim=2, stable=True))
    counts = (~is_repeat).sum(2, keepdim=True)
    slots = torch.arange(indices.shape[2], device=indices.device)
    draws = torch.randint(2**62, indices.shape, device=indices.device) % counts
    resampled = distinct.gather(2, torch.where(slots < counts, slots, draws))
    return resampled, counts[..., 0].to("cpu", torch.float32)


@fx.wrap
def _joined(offsets: Tensor, features: Tensor | None, indices: Tensor, use_xyz: bool) -> Tensor:
    if features is None:
        if not use_xyz:
            raise AssertedValueError("features is None; expected a tensor, since use_xyz is false")
        return offsets
    grouped = grouping_operation(features, indices)
    return joined([offsets, grouped], 1) if use_xyz else grouped


class QueryAndGroup(nn.Module):
    """Finds each centre's neighbours, and gathers their offsets from it and their features.

    This is the grouping step of a PointNet++ set abstraction layer. Below, K is `sample_num`.

    Args:
        max_radius: the outer radius of `ball_query`. With None, the neighbours are the K nearest
            points instead.
        sample_num: the number of neighbours of each centre.
        min_radius: the inner radius of `ball_query`.
        use_xyz: whether the result's first three channels are the neighbours' offsets from their
            centre. It must be true if there are no features.
        return_grouped_xyz: whether to return the neighbours' coordinates too.
        normalize_xyz: whether to divide the offsets by `max_radius`.
        uniform_sample: whether a group with too few neighbours is padded with random draws from
            them. Otherwise its first neighbour is repeated.
        return_unique_cnt: whether to return each group's number of distinct neighbours too. It
            needs `uniform_sample`.
        return_grouped_idx: whether to return the neighbours' indices too.

    Shape:
        - Input: `points_xyz` (B, N, 3), `center_xyz` (B, M, 3), and optionally `features`
          (B, C, N).
        - Output: (B, 3 + C, M, K), or (B, C, M, K) without `use_xyz`.
        - With any `return_` option, the output is a tuple of that and those asked for, in this
          order: coordinates (B, 3, M, K), counts (B, M) as float32 on the CPU, and indices
          (B, M, K).

    State dict:
        It has no keys.

    Example:
        >>> points = torch.tensor([[[0.0, 0, 0], [5, 0, 0], [6, 0, 0]]])
        >>> features = torch.tensor([[[10.0, 20, 30]]])
        >>> groups = QueryAndGroup(max_radius=2, sample_num=2)(points, points[:, 1:2], features)
        >>> groups[0, :, 0].tolist()  # the offsets in x, y and z, and then the feature
        [[0.0, 1.0], [0.0, 0.0], [0.0, 0.0], [20.0, 30.0]]
    """

    def __init__(
        self,
        max_radius: float | None,
        sample_num: int,
        min_radius: float = 0.0,
        use_xyz: bool = True,
        return_grouped_xyz: bool = False,
        normalize_xyz: bool = False,
        uniform_sample: bool = False,
        return_unique_cnt: bool = False,
        return_grouped_idx: bool = False,
    ) -> None:
        super().__init__()
        if return_unique_cnt and not uniform_sample:
            raise AssertedValueError("return_unique_cnt needs uniform_sample")
        if normalize_xyz and max_radius is None:
            raise AssertedValueError("normalize_xyz needs a max_radius")
        self.max_radius, self.min_radius, self.sample_num = max_radius, min_radius, sample_num
        self.use_xyz, self.normalize_xyz, self.uniform_sample = (
            use_xyz,
            normalize_xyz,
            uniform_sample,
        )
        self.return_grouped_xyz, self.return_grouped_idx = return_grouped_xyz, return_grouped_idx
        self.return_unique_cnt = return_unique_cnt

    def forward(
        self, points_xyz: Tensor, center_xyz: Tensor, features: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        """Groups points (B, N, 3) and features (B, C, N) around centres (B, M, 3)."""
        radius, count = self.max_radius, self.sample_num
        if radius is None:
            indices = nearest(points_xyz, center_xyz, count)[0]
        else:
            indices = ball_query(self.min_radius, radius, count, points_xyz, center_xyz)
        if self.uniform_sample:
            indices, distinct = _resample_uniformly(indices)
        grouped_xyz = grouping_operation(points_xyz.transpose(1, 2), indices)
        offsets = grouped_xyz - center_xyz.transpose(1, 2)[..., None]
        if self.normalize_xyz and radius:
            offsets = offsets / radius
        results = [_joined(offsets, features, indices, self.use_xyz)]
        results += [grouped_xyz] if self.return_grouped_xyz else []
        results += [distinct] if self.return_unique_cnt else []
        results += [indices] if self.return_grouped_idx else []
        return tuple(results) if len(results) > 1 else results[0]

    def extra_repr(self) -> str:
        return describe(self, "max_radius", "sample_num", "min_radius", "use_xyz")


@fx.wrap
def _as_one_group(xyz: Tensor, features: Tensor | None, use_xyz: bool) -> Tensor:
    batch, count, _ = check_cloud("xyz", xyz)
    if features is None:
        return xyz.transpose(1, 2)[:, :, None].clone(memory_format=torch.contiguous_format)
    check_tensor("features", features, FLOAT_DTYPES, "B, C, N", batch, None, count)
    parts = [xyz.transpose(1, 2), features] if use_xyz else [features]
    return joined([each[:, :, None] for each in parts], 1)


class GroupAll(nn.Module):
    """Makes one group of each whole cloud, for the last set abstraction layer of PointNet++.

    It is called as `QueryAndGroup` is, but ignores the centres and keeps absolute coordinates.

    Args:
        use_xyz: whether the coordinates come before the features in the result. With no features,
            the result is the coordinates either way.

    Shape:
        - Input: `xyz` (B, N, 3), `new_xyz` (ignored), and optionally `features` (B, C, N).
        - Output: (B, 3 + C, 1, N), or (B, C, 1, N) without `use_xyz`.

    State dict:
        It has no keys.

    Example:
        >>> xyz, features = torch.tensor([[[1.0, 2, 3], [4, 5, 6]]]), torch.tensor([[[7.0, 8]]])
        >>> GroupAll()(xyz, None, features)[0, :, 0].tolist()
        [[1.0, 4.0], [2.0, 5.0], [3.0, 6.0], [7.0, 8.0]]
    """

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(
        self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        """Joins points (B, N, 3) and features (B, C, N) into one group. `new_xyz` is ignored."""
        return _as_one_group(xyz, features, self.use_xyz)

    def extra_repr(self) -> str:
        return describe(self, "use_xyz")


GroupingOperation = function_form(grouping_operation)
