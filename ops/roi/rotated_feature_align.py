"""Refining a map by each pixel's best box (Yang et al., "R3Det", 2021)."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from cvops.ops.points.three_interpolate import three_interpolate
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, AssertedValueError, check_tensor
from cvops.registry.tensors import reshaped

__all__ = ["RotatedFeatureAlignFunction", "rotated_feature_align"]


def _check(boxes: Tensor, spatial_scale: float, points: int) -> None:
    _, height, width, _ = check_tensor("boxes", boxes, FLOAT_DTYPES, "N, H, W, 5", *[None] * 3, 5)
    if points not in (1, 5):
        raise AssertedValueError(f"points is {points}; expected 1 or 5")
    if height * width >= 2**31 or max(height, width) > 2**24:
        raise ValueError(
            f"the map is {height} x {width}; expected under 2^31 pixels, and sides up to 2^24"
        )


def _output(boxes: Tensor, _: float, points: int) -> tuple[Tensor, Tensor]:
    shape = boxes.shape[0], boxes.shape[1] * boxes.shape[2], 1 + 4 * points
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    return boxes.new_empty(shape, dtype=torch.int32), boxes.new_empty(shape, dtype=dtype)


# For each output pixel, this op lists the pixels to add up and their weights: first the pixel
# itself, then the four bilinear corners of each sample.
feature_taps = Operator(
    "feature_taps",
    "Tensor boxes, float spatial_scale, int points",
    differentiable=(),
    check=_check,
    output=_output,
    returns="(Tensor, Tensor)",
)


@fx.wrap
def rotated_feature_align(
    features: Tensor, best_rbboxes: Tensor, spatial_scale: float = 1 / 8, points: int = 1
) -> Tensor:
    """Adds to each pixel the bilinear samples at its own box's centre, and optionally corners.

    Args:
        features: (N, C, H, W).
        best_rbboxes: one box for each pixel, (N, H, W, 5) or (N * H * W, 5), as (y, x, w, h, angle
            in radians). Note that y comes first. mmrotate passes x first, so its models sample the
            transposed position, and were trained that way.
        spatial_scale: multiplies y, x, w and h to give the map's pixels.
        points: 1 to sample the centre, or 5 to sample the centre and the four corners.

    Returns:
        (N, C, H, W) in the dtype of `features`.

    Example:
        >>> import torch
        >>> boxes = torch.tensor([[0.0, 1, 1, 1, 0], [0, 9, 1, 1, 0]])
        >>> rotated_feature_align(torch.tensor([[[[1.0, 10]]]]), boxes, 1.0)
        tensor([[[[11., 10.]]]])
    """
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
    terms = feature_taps(boxes.reshape(images, height, width, 5), spatial_scale, points)
    return reshaped(three_interpolate(features.flatten(2), *terms), features.shape)


class RotatedFeatureAlignFunction:
    """mmcv's class form of `rotated_feature_align`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(rotated_feature_align)
