"""RoI align for rotated boxes."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator

__all__ = ["RoIAlignRotated", "RoIAlignRotatedFunction", "roi_align_rotated"]


def _check(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    _roi.check_boxes(input, rois, output_size, spatial_scale, columns=6)
    _roi.check_sampling_ratio(sampling_ratio)


_operator = Operator(
    "roi_align_rotated",
    "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale, int sampling_ratio, "
    "bool aligned, bool clockwise",
    differentiable=("input",),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_roi.pooled_output,
    saves=("rois",),
    multiply_adds=_roi.aligned_multiply_adds,
)


def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """Computes the average of `roi_align`, with each box's grid rotated about its centre.

    Args:
        input: (N, C, H, W).
        rois: (K, 6) as (image index, centre x, centre y, width, height, angle in radians). They get
            no gradient.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.
        clockwise: whether a positive angle rotates a box clockwise, on an image whose y axis points
            down.

    Returns:
        (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> import torch
        >>> input = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> quarter_turn = torch.tensor([[0, 1, 1, 2, 2, torch.pi / 2]])
        >>> roi_align_rotated(input, quarter_turn, 2, 1.0, clockwise=True).round()
        tensor([[[[2., 4.],
                  [1., 3.]]]])
    """
    size = per_axis(output_size)
    return _operator(input, rois, size, spatial_scale, sampling_ratio, aligned, clockwise)


class RoIAlignRotatedFunction:
    """mmcv's class form of `roi_align_rotated`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 6) as (image index, centre x, centre y, width,
            height, angle in radians).
        - Output: (K, C, ph, pw).

    State dict:
        None.

    Example:
        >>> import torch
        >>> input = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> quarter_turn = torch.tensor([[0, 1, 1, 2, 2, torch.pi / 2]])
        >>> RoIAlignRotatedFunction.apply(input, quarter_turn, 2, 1.0).round()
        tensor([[[[3., 1.],
                  [4., 2.]]]])
    """

    apply = staticmethod(roi_align_rotated)


class RoIAlignRotated(nn.Module):
    """RoI align for rotated boxes, which pools each box to an upright map of a fixed size.

    Each bin averages a grid of bilinear samples that is rotated with the box. This is
    `roi_align_rotated` as a layer.

    `out_size` and `sample_num` are deprecated names for `output_size` and `sampling_ratio`.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.
        clockwise: whether a positive angle rotates a box clockwise, on an image whose y axis points
            down.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 6) as (image index, centre x, centre y, width,
            height, angle in radians).
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])
        >>> quarter_turn = torch.tensor([[0, 1, 1, 2, 2, torch.pi / 2]])
        >>> RoIAlignRotated(2, spatial_scale=1.0, clockwise=True)(input, quarter_turn).round()
        tensor([[[[2., 4.],
                  [1., 3.]]]])
    """

    @_roi.accepts_old_keywords
    def __init__(
        self,
        output_size: Size,
        spatial_scale: float,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = per_axis(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)
        self.aligned, self.clockwise = aligned, clockwise

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        grid = self.output_size, self.spatial_scale, self.sampling_ratio
        return roi_align_rotated(input, rois, *grid, self.aligned, self.clockwise)

    def extra_repr(self) -> str:
        return describe(
            self, "output_size", "spatial_scale", "sampling_ratio", "aligned", "clockwise"
        )
