"""Precise RoI pooling (Jiang et al., "IoU-Net", 2018)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, linear_in_first, per_axis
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
    """Computes each bin's exact mean of the bilinearly interpolated map, without sampling.

    Args:
        features: (N, C, H, W), with pixel (r, c) at y = r and x = c. It counts as zero beyond its
            borders.
        rois: (K, 5) as (image index, x1, y1, x2, y2). The corners get gradients. A box with no area
            gives zeros.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.

    Returns:
        (K, C, ph, pw) in the dtype of `features`.

    Example:
        >>> import torch
        >>> prroi_pool(torch.tensor([[[[1.0, 2], [3, 4]]]]), torch.tensor([[0.0, 0, 0, 1, 1]]), 1)
        tensor([[[[2.5000]]]])
    """
    return _operator(features, rois, per_axis(output_size), spatial_scale)


class PrRoIPoolFunction:
    """mmcv's class form of `prroi_pool`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(prroi_pool)


class PrRoIPool(nn.Module):
    """IoU-Net's precise RoI pooling, which is differentiable in the boxes too.

    Each bin is the exact mean of the bilinearly interpolated map over it. This is `prroi_pool` as a
    layer.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.

    Shape:
        - Input: `features` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> ramp = torch.arange(4.0).expand(1, 1, 4, 4)  # each pixel holds its x
        >>> box = torch.tensor([[0.0, 0, 0, 2, 2]], requires_grad=True)
        >>> mean = PrRoIPool(1)(ramp, box)  # (x1 + x2) / 2
        >>> mean.backward()
        >>> round(mean.item(), 4), round(box.grad[0, 3].item(), 4)
        (1.0, 0.5)
    """

    def __init__(self, output_size: Size, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = per_axis(output_size), float(spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return prroi_pool(features, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale")
