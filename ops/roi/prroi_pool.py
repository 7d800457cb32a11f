"""Precise RoI pooling (Jiang et al., "IoU-Net", 2018)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, function_form, linear_in_first, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator

__all__ = ["PrRoIPool", "PrRoIPoolFunction", "prroi_pool"]

_operator = Operator(
    "prroi_pool",
    "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale",
    differentiable=("input", "rois"),
    feature_maps=("input",),
    check=_roi.check_boxes,
    check_values=_roi.check_images,
    output=_roi.pooled_output,
    saves=linear_in_first,
)


def prroi_pool(
    features: Tensor, rois: Tensor, output_size: Size, spatial_scale: float = 1.0
) -> Tensor:
    """The exact mean over each bin of the bilinear surface, which is zero outside the map.

    Args:
        features: (N, C, H, W), with pixel (r, c) at y = r and x = c.
        rois: (K, 5) as (image index, x1, y1, x2, y2), with gradients. One with no area gives 0.
        output_size, spatial_scale: as for `roi_align`.

    Returns:
        (K, C, ph, pw) in the features' dtype.

    Example:
        >>> import torch
        >>> prroi_pool(torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.tensor([[0.0, 0, 0, 1, 1]]), 1)
        tensor([[[[2.5000]]]])
    """
    return _operator(features, rois, per_axis(output_size), spatial_scale)


PrRoIPoolFunction = function_form(prroi_pool)


class PrRoIPool(nn.Module):
    """`prroi_pool` as a layer."""

    def __init__(self, output_size: Size, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return prroi_pool(features, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")
