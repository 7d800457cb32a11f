"""RoI max pooling (Girshick, "Fast R-CNN", 2015)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator

__all__ = ["RoIPool", "RoIPoolFunction", "roi_pool"]


def _declare(name: str) -> Operator:
    return Operator(
        name,
        "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale",
        differentiable=("input",),
        feature_maps=("input",),
        check=_roi.check_boxes,
        check_values=_roi.check_images,
        output=_roi.pooled_output,
    )


_operator, _rounded_operator = _declare("roi_pool"), _declare("roi_pool_rounded")


@_roi.not_torchvisions
def roi_pool(input: Tensor, rois: Tensor, output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """Divides each box into bins, and takes the largest pixel that each touches.

    Args:
        input: (N, C, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2), with x2 and y2 inside the box. Unlike
            torchvision's, corners are not rounded.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: turns the boxes' coordinates into the map's.

    Returns:
        (K, C, ph, pw) in input's dtype. A bin with a NaN gives NaN, and an empty one 0.

    Example:
        >>> import torch
        >>> input = torch.arange(8.0).view(1, 1, 2, 4)
        >>> roi_pool(input, torch.tensor([[0.0, 0, 0, 3, 1]]), (1, 2))
        tensor([[[[5., 7.]]]])
    """
    return _operator(input, rois, per_axis(output_size), spatial_scale)


def roi_pool_rounded(
    input: Tensor, rois: Tensor, output_size: Size, spatial_scale: float
) -> Tensor:
    """torchvision's form: scaled corners are rounded, and a box has at least one pixel."""
    return _rounded_operator(input, rois, per_axis(output_size), spatial_scale)


class RoIPoolFunction:
    """`roi_pool` as mmcv spells it: `RoIPoolFunction.apply(...)`."""

    apply = staticmethod(roi_pool)


class RoIPool(nn.Module):
    """`roi_pool` as a layer."""

    def __init__(self, output_size: Size, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")
