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
    """Divides each box into bins, and takes the largest pixel that each bin touches.

    This is mmcv's form, which does not round the boxes' corners.
    `cvops.compat.torchvision.roi_pool` rounds them.

    Args:
        input: (N, C, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2). Column x2 and row y2 belong to the box.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.

    Returns:
        (K, C, ph, pw) in the dtype of `input`. A bin that holds a NaN gives NaN, and an empty bin
        gives 0.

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
    """Computes torchvision's form, which rounds the scaled corners and keeps at least a pixel."""
    return _rounded_operator(input, rois, per_axis(output_size), spatial_scale)


class RoIPoolFunction:
    """mmcv's class form of `roi_pool`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 3, 1]])
        >>> RoIPoolFunction.apply(input, box, (1, 2), 1.0)
        tensor([[[[5., 7.]]]])
    """

    apply = staticmethod(roi_pool)


class RoIPool(nn.Module):
    """Fast R-CNN's RoI pooling, which max-pools each box of a feature map to a fixed size.

    Each box is divided into bins, and each bin takes the largest pixel that it touches. Column x2
    and row y2 belong to the box, and its corners are not rounded. This is `roi_pool` as a layer.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 3, 1]])
        >>> RoIPool((1, 2))(input, box)  # the maxima of the map's two halves
        tensor([[[[5., 7.]]]])
    """

    def __init__(self, output_size: Size, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")
