"""Sampling maps at relative points (Kirillov et al., "PointRend", 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, joined, per_axis
from cvops.ops.roi._roi import check_images
from cvops.registry.tensors import can_read, reshaped, widened

__all__ = [
    "SimpleRoIAlign",
    "abs_img_point_to_rel_img_point",
    "point_sample",
    "rel_roi_point_to_abs_img_point",
    "rel_roi_point_to_rel_img_point",
]


def point_sample(
    input: Tensor, points: Tensor, align_corners: bool = False, **kwargs: Any
) -> Tensor:
    """Samples a map at points whose coordinates run from 0 to 1, by `grid_sample`.

    Args:
        input: (N, C, H, W).
        points: (N, P, 2) or a grid (N, h, w, 2), as (x, y).
        align_corners: if false, 0 and 1 are the map's outer edges. If true, they are the centres of
            its outermost pixels.
        **kwargs: passed to `grid_sample`, such as `mode` and `padding_mode`.

    Returns:
        (N, C, P), or (N, C, h, w) for a grid.

    Example:
        >>> import torch
        >>> point_sample(torch.tensor([[[[1.0, 3]]]]), torch.tensor([[[0.5, 0.5]]]))
        tensor([[[2.]]])
    """
    grid = 2 * (points[:, :, None] if points.dim() == 3 else points) - 1
    # CUDA autocast rejects a 16-bit dtype other than its own, so such a tensor is widened first.
    if input.is_cuda and torch.is_autocast_enabled():
        lowest = torch.get_autocast_dtype("cuda")
        input, grid = (x if x.dtype == lowest else widened(x) for x in (input, grid))
    samples = F.grid_sample(input, grid, align_corners=align_corners, **kwargs)
    return reshaped(samples, samples.shape[:3]) if points.dim() == 3 else samples


def rel_roi_point_to_abs_img_point(rois: Tensor, rel_roi_points: Tensor) -> Tensor:
    """Converts points relative to their boxes into the image's pixels.

    Args:
        rois: (K, 4) as (x1, y1, x2, y2), or (K, 5) with the image index first.
        rel_roi_points: (K, P, 2) as (x, y), where 0 and 1 are the edges of the point's box.

    Returns:
        (K, P, 2) as (x, y), detached from autograd.
    """
    low, high = rois[:, None, -4:-2], rois[:, None, -2:]
    return (low + rel_roi_points * (high - low)).detach()


def abs_img_point_to_rel_img_point(
    abs_img_points: Tensor, img: Tensor | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """Converts points in the image's pixels into the 0 to 1 coordinates of `point_sample`.

    Args:
        abs_img_points: (K, P, 2) as (x, y).
        img: the feature map (N, C, H, W), or its (H, W).
        spatial_scale: the map's pixels per image pixel.

    Returns:
        (K, P, 2) as (x, y).
    """
    height, width = img.shape[2:] if isinstance(img, Tensor) else img
    x, y = abs_img_points[..., :1] / width, abs_img_points[..., 1:2] / height
    return joined([x, y], -1) * spatial_scale


def rel_roi_point_to_rel_img_point(
    rois: Tensor, rel_roi_points: Tensor, img: Tensor | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """Converts points relative to their boxes into the 0 to 1 coordinates of `point_sample`.

    Args:
        rois: (K, 4) as (x1, y1, x2, y2), or (K, 5) with the image index first.
        rel_roi_points: (K, P, 2) as (x, y), where 0 and 1 are the edges of the point's box.
        img: the feature map (N, C, H, W), or its (H, W).
        spatial_scale: the map's pixels per image pixel.

    Returns:
        (K, P, 2) as (x, y), detached from autograd.

    Example:
        >>> import torch
        >>> box, middle = torch.tensor([[0.0, 0, 4, 2]]), torch.full((1, 1, 2), 0.5)
        >>> rel_roi_point_to_rel_img_point(box, middle, (4, 4))
        tensor([[[0.5000, 0.2500]]])
    """
    return abs_img_point_to_rel_img_point(
        rel_roi_point_to_abs_img_point(rois, rel_roi_points), img, spatial_scale
    )


class SimpleRoIAlign(nn.Module):
    """PointRend's RoI align, which takes one bilinear sample at the centre of each bin.

    It is built on `point_sample`, so the map counts as zero beyond its borders, where `RoIAlign`
    would clamp a sample that is just outside. The results are in the order of the boxes.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        aligned: if true, `point_sample` is called with `align_corners=False`, so that pixel i
            covers the interval from i to i + 1. If false, it is called with `align_corners=True`.

    Shape:
        - Input: `features` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> features = torch.arange(8.0).view(1, 1, 2, 4)
        >>> SimpleRoIAlign((1, 2), 1.0)(features, torch.tensor([[0.0, 0, 0, 4, 2]]))
        tensor([[[[2.5000, 4.5000]]]])
    """

    def __init__(self, output_size: Size, spatial_scale: float, aligned: bool = True) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)
        self.aligned, self.use_torchvision = aligned, False

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pools `features` (N, C, H, W) in `rois` (K, 5), and returns (K, C, ph, pw)."""
        if rois.is_cpu and can_read(rois):
            # Where the indices cannot be checked, a box that names no image keeps its NaN fill.
            check_images(features, rois)
        y, x = (
            (torch.arange(n, device=rois.device).to(rois.dtype) + 0.5) / n for n in self.output_size
        )
        centres = torch.cartesian_prod(y, x).flip(1)[None]
        points = rel_roi_point_to_rel_img_point(rois, centres, features, self.spatial_scale).to(
            features.dtype
        )
        pooled = features.new_full((len(rois), features.shape[1], centres.shape[1]), torch.nan)
        for image, maps in enumerate(features.split(1)):
            members = (rois[:, 0].long() == image).nonzero()[:, 0]
            pooled[members] = point_sample(maps, points[None, members], not self.aligned)[
                0
            ].transpose(0, 1)
        return reshaped(pooled, (*pooled.shape[:2], *self.output_size))

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "aligned")
