"""Rotation-invariant RoI align (Han et al., "ReDet", 2021)."""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe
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
    """Pools rotated boxes, and rolls each feature's orientation channels by the box's angle.

    The pooling is `roi_align_rotated` with `aligned=False`. Then let t = angle * O / (2 pi), k =
    floor(t) and f = t - k. Orientation o of the result is 1 - f times orientation o - k, plus f
    times orientation o - k + 1, both modulo O. This blend jumps where t is an integer, but ReDet's
    trained weights depend on it.

    Args:
        features: (N, C, H, W).
        rois: (K, 6) as (image index, centre x, centre y, width, height, angle in radians). They get
            no gradient.
        out_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        num_samples: the samples along each side of a bin. If it is 0 or negative, each side takes
            its length in pixels, rounded up.
        num_orientations: O, which must divide C. Each run of O consecutive channels holds one
            feature at O orientations.
        clockwise: whether a positive angle rotates a box clockwise, on an image whose y axis points
            down.

    Returns:
        (K, C, ph, pw) in the dtype of `features`.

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


class RiRoIAlignRotatedFunction:
    """mmcv's class form of `riroi_align_rotated`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(riroi_align_rotated)


class RiRoIAlignRotated(nn.Module):
    """ReDet's rotation-invariant RoI align, for the features of a rotation-equivariant network.

    It pools rotated boxes, and rolls each feature's orientation channels by the box's angle. This
    is `riroi_align_rotated` as a layer, and that function gives the formula.

    Args:
        out_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        num_samples: the samples along each side of a bin. If it is 0 or negative, each side takes
            its length in pixels, rounded up.
        num_orientations: O, which must divide C. Each run of O consecutive channels holds one
            feature at O orientations.
        clockwise: whether a positive angle rotates a box clockwise, on an image whose y axis points
            down.

    Shape:
        - Input: `features` (N, C, H, W), and `rois` (K, 6) as (image index, centre x, centre y,
            width, height, angle in radians).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> features = torch.arange(4.0).view(1, 4, 1, 1)  # one feature at four orientations
        >>> box = torch.tensor([[0, 0, 0, 1, 1, 1.6]])  # just over a quarter turn
        >>> RiRoIAlignRotated(1, 1.0, num_orientations=4)(features, box).flatten().round()
        tensor([3., 0., 1., 2.])
    """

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
