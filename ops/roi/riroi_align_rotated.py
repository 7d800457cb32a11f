"""Rotation-invariant RoI align (Han et al., "ReDet", 2021)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, function_form
from cvops.ops.roi.roi_align_rotated import roi_align_rotated
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_divides, check_tensor

__all__ = ["RiRoIAlignRotated", "RiRoIAlignRotatedFunction", "riroi_align_rotated"]


def _check(input: Tensor, angles: Tensor, num_orientations: int) -> None:
    shape = check_tensor("input", input, FLOAT_DTYPES, "K, C, ph, pw", None, None, None, None)
    check_tensor("angles", angles, FLOAT_DTYPES, "K", shape[0])
    check_divides("num_orientations", num_orientations, "C", shape[1])
    if num_orientations > 2**16 or shape[1] * shape[2] * shape[3] >= 2**31:
        raise ValueError(
            f"input has shape {tuple(shape)}, and num_orientations is {num_orientations}; "
            "expected fewer than 2^31 values a box, and at most 2^16"
        )


blend_orientations = Operator(
    "blend_orientations",
    "Tensor input, Tensor angles, int num_orientations",
    differentiable=("input",),
    check=_check,
    output=lambda *, input: input.new_empty(input.shape),
    saves=("angles",),
)


def riroi_align_rotated(
    features: Tensor,
    rois: Tensor,
    out_size: Size,
    spatial_scale: float,
    num_samples: int = 0,
    num_orientations: int = 8,
    clockwise: bool = False,
) -> Tensor:
    """`roi_align_rotated`, not aligned, with each feature's orientations turned by the box's angle.

    With O orientations, t = angle * O / 2 pi, k = floor(t) and f = t - k, orientation o becomes
    1 - f of o - k and f of o - k + 1. That jumps where t is whole, but trained weights need it.

    Example:
        >>> import torch
        >>> features, roi = torch.arange(4.0).view(1, 4, 1, 1), torch.tensor([[0, 0, 0, 1, 1, 1.6]])
        >>> riroi_align_rotated(features, roi, 1, 1.0, 1, 4).flatten().round()
        tensor([3., 0., 1., 2.])
    """
    pooled = roi_align_rotated(
        features, rois, out_size, spatial_scale, num_samples, False, clockwise
    )
    return blend_orientations(pooled, rois[:, 5].detach(), num_orientations)


RiRoIAlignRotatedFunction = function_form(riroi_align_rotated)


class RiRoIAlignRotated(nn.Module):
    """`riroi_align_rotated` as a layer."""

    def __init__(
        self,
        out_size: Size,
        spatial_scale: float,
        num_samples: int = 0,
        num_orientations: int = 8,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        self.out_size, self.spatial_scale, self.clockwise = (
            out_size,
            float(spatial_scale),
            clockwise,
        )
        self.num_samples, self.num_orientations = int(num_samples), int(num_orientations)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        options = self.num_samples, self.num_orientations, self.clockwise
        return riroi_align_rotated(features, rois, self.out_size, self.spatial_scale, *options)

    def extra_repr(self) -> str:
        return describe(
            self, "out_size", "spatial_scale", "num_samples", "num_orientations", "clockwise"
        )
