"""Refining a map by each pixel's best box (Yang et al., "R3Det", 2021)."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from cvops.ops.core._arguments import function_form
from cvops.ops.points.three_interpolate import three_interpolate
from cvops.registry.checks import FLOAT_DTYPES, AssertedValueError, check_tensor

__all__ = ["RotatedFeatureAlignFunction", "rotated_feature_align"]


def _places(boxes: Tensor, scale: float, points: int) -> Tensor:
    """(N, H * W, points, 2) as (y, x)."""
    centres = boxes[:, :, None, :2] * scale
    if points == 1:
        return centres
    cos, sin = boxes[..., 4:].cos(), boxes[..., 4:].sin()
    along = torch.cat([sin, cos], 2) * (boxes[..., 2:3] * (scale / 2))
    across = torch.cat([cos, -sin], 2) * (boxes[..., 3:4] * (scale / 2))
    return centres + torch.stack(
        [torch.zeros_like(along), along + across, along - across, across - along, -along - across],
        2,
    )


@fx.wrap
def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Adds to each pixel the samples at its box's centre and, if `points` is 5, at its corners.

    Args:
        features: (N, C, H, W).
        best_rbboxes: (N, H, W, 5) or (N * H * W, 5), as (y, x, w, h, angle). mmrotate passes x
            first, so its models read the mirrored place, and were trained so.
        spatial_scale: multiplies the first four.
        points: 1 or 5.

    Example:
        >>> boxes = torch.tensor([[0.0, 1, 1, 1, 0], [0, 9, 1, 1, 0]])
        >>> rotated_feature_align(torch.tensor([[[[1.0, 10]]]]), boxes, 1.0)
        tensor([[[[11., 10.]]]])
    """
    if points not in (1, 5):
        raise AssertedValueError(f"rotated_feature_align: points is {points}; expected 1 or 5")
    images, _, height, width = check_tensor(
        "features", features, FLOAT_DTYPES, "N, C, H, W", *[None] * 4
    )
    axes = (
        ("N*H*W, 5", images * height * width)
        if best_rbboxes.dim() == 2
        else ("N, H, W, 5", images, height, width)
    )
    check_tensor("best_rbboxes", best_rbboxes, FLOAT_DTYPES, *axes, 5)
    boxes = best_rbboxes.detach().to(torch.promote_types(features.dtype, torch.float32))
    places = _places(boxes.reshape(images, height * width, 5), spatial_scale, points)
    own = torch.arange(height * width, dtype=torch.int32, device=features.device)[:, None].expand(
        images, -1, 1
    )
    pixels, shares, is_inside = [], [], []
    for place, side in zip(places.unbind(3), (height, width)):
        clamped = place.nan_to_num(0).clamp(0, side - 1)
        pixels.append(torch.stack([clamped, clamped.ceil()], 3).int())
        shares.append(torch.stack([1 - clamped.frac(), clamped.frac()], 3))
        is_inside.append((place >= -1) & (place <= side))
    counts = (is_inside[0] & is_inside[1])[..., None, None]
    indices = torch.where(
        counts, pixels[0][..., None] * width + pixels[1][..., None, :], own[..., None, None]
    )
    weights = shares[0][..., None] * shares[1][..., None, :] * counts
    terms = (
        torch.cat([own, indices.flatten(2)], 2),
        torch.nn.functional.pad(weights.flatten(2), (1, 0), value=1),
    )
    return three_interpolate(features.flatten(2), *terms).view(features.shape)


RotatedFeatureAlignFunction = function_form(rotated_feature_align)
