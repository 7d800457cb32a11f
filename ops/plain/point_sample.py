"""Sampling maps at relative points (Kirillov et al., "PointRend", 2020)."""

from __future__ import annotations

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
    """`grid_sample` at (x, y) from 0 to 1: (N, P, 2) gives (N, C, P), and (N, h, w, 2) four axes.

    Example:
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
    """From points (K, P, 2) within boxes (K, 4), or (K, 5) with the index first, to pixels."""
    low, high = rois[:, None, -4:-2], rois[:, None, -2:]
    return (low + rel_roi_points * (high - low)).detach()


def abs_img_point_to_rel_img_point(
    abs_img_points: Tensor, img: Any, spatial_scale: float = 1.0
) -> Tensor:
    """`img` is the maps (N, C, H, W), or (H, W)."""
    height, width = img.shape[2:] if isinstance(img, Tensor) else img
    x, y = abs_img_points[..., :1] / width, abs_img_points[..., 1:2] / height
    return joined([x, y], -1) * spatial_scale


def rel_roi_point_to_rel_img_point(
    rois: Tensor, rel_roi_points: Tensor, img: Any, spatial_scale: float = 1.0
) -> Tensor:
    """From points (K, P, 2) within boxes to `point_sample`'s, for maps `img` or of that (H, W).

    Example:
        >>> box, middle = torch.tensor([[0.0, 0, 4, 2]]), torch.full((1, 1, 2), 0.5)
        >>> rel_roi_point_to_rel_img_point(box, middle, (4, 4))
        tensor([[[0.5000, 0.2500]]])
    """
    return abs_img_point_to_rel_img_point(
        rel_roi_point_to_abs_img_point(rois, rel_roi_points), img, spatial_scale
    )


class SimpleRoIAlign(nn.Module):
    """One `point_sample` at the middle of each bin. Outside the map it fades to zero."""

    def __init__(self, output_size: Size, spatial_scale: float, aligned: bool = True) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)
        self.aligned, self.use_torchvision = aligned, False

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """From (N, C, H, W) and (K, 5), gives (K, C, ph, pw) in the order of the boxes."""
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
