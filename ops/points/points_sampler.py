"""Sampling by coordinates and by features (Yang et al., "3DSSD", 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import describe, joined
from cvops.ops.points._clouds import check_cloud
from cvops.ops.points.furthest_point_sample import furthest_point_sample
from cvops.registry.checks import FLOAT_DTYPES, AssertedValueError, check_tensor

__all__ = ["PointsSampler"]

# Each mode samples once per entry, which says whether the features count toward the distances.
_PASSES = {"D-FPS": (False,), "F-FPS": (True,), "FS": (True, False)}


@fx.wrap
def _sample(xyz: Tensor, features: Tensor | None, stages: Sequence[tuple[int, str, int]]) -> Tensor:
    batch, count, _ = check_cloud("points_xyz", xyz)
    picks, start = [], 0
    for number, mode, end in stages:
        if end > count:
            raise AssertedValueError(f"fps_sample_range_list has {end}; expected at most N={count}")
        part = slice(start, None if end == -1 else end)
        for uses_features in _PASSES[mode]:
            points = xyz[:, part]
            if uses_features:
                if features is None:
                    raise AssertedValueError(f"features is None; expected a tensor for {mode!r}")
                check_tensor("features", features, FLOAT_DTYPES, "B, C, N", batch, None, count)
                points = joined([points, features[:, :, part].transpose(1, 2)], 2)
            picks.append(furthest_point_sample(points, number) + start)
        start = end
    return torch.cat(picks, 1)


class PointsSampler(nn.Module):
    """Farthest point sampling by coordinates, by features or by both, as in 3DSSD.

    Each cloud is cut into consecutive slices, and each slice is sampled in its own way. The three
    lists have one entry per slice.

    Args:
        num_point: how many points to pick from each slice.
        fps_mod_list: how each slice measures distance. "D-FPS" uses the coordinates, and "F-FPS"
            the coordinates and features together. "FS" samples by "F-FPS" and then by "D-FPS", so
            it picks twice as many points.
        fps_sample_range_list: the index at which each slice ends. The last may be -1, for the end
            of the cloud.

    Shape:
        - Input: `points_xyz` (B, N, 3), and `features` (B, C, N), which "D-FPS" does not need.
        - Output: (B, total picks) int32 indices into the whole cloud, slice after slice.

    State dict:
        It has no keys.

    Example:
        >>> xyz = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]])
        >>> features = torch.tensor([[[0.0, 9, 0]]])
        >>> PointsSampler([2], ["FS"])(xyz, features)  # two by features, then two by coordinates
        tensor([[0, 1, 0, 2]], dtype=torch.int32)
    """

    def __init__(
        self,
        num_point: Sequence[int],
        fps_mod_list: Sequence[Literal["D-FPS", "F-FPS", "FS"]] = ("D-FPS",),
        fps_sample_range_list: Sequence[int] = (-1,),
    ) -> None:
        super().__init__()
        if not len(num_point) == len(fps_mod_list) == len(fps_sample_range_list) > 0:
            raise AssertedValueError(
                "num_point, fps_mod_list and fps_sample_range_list must have one entry a stage"
            )
        for mode in set(fps_mod_list) - _PASSES.keys():
            raise KeyError(f"fps_mod_list has {mode!r}; expected one of {list(_PASSES)}")
        *inner, last = fps_sample_range_list
        ends = [0, *inner] if last == -1 else [0, *inner, last]
        if ends != sorted(ends):
            raise ValueError(
                f"fps_sample_range_list is {list(fps_sample_range_list)}; "
                "expected rising ends, of which only the last may be -1"
            )
        self.num_point, self.fps_mod_list = num_point, fps_mod_list
        self.fps_sample_range_list = fps_sample_range_list

    def forward(self, points_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        """Returns the indices picked from points (B, N, 3) with features (B, C, N)."""
        stages = list(zip(self.num_point, self.fps_mod_list, self.fps_sample_range_list))
        return _sample(points_xyz, features, stages)

    def extra_repr(self) -> str:
        return describe(self, "num_point", "fps_mod_list", "fps_sample_range_list")
