"""Position-sensitive RoI align (Li et al., "Light-Head R-CNN", 2017)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _position_sensitive, _roi
from cvops.registry import Operator


def _check(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
) -> None:
    _position_sensitive.check(input, rois, output_size, spatial_scale)
    _roi.check_sampling_ratio(sampling_ratio)


def _multiply_adds(
    *, input: Tensor, rois: Tensor, output_size: Sequence[int], sampling_ratio: int
) -> int:
    channels = _position_sensitive.output_channels(input, output_size)
    return _roi.multiply_adds(rois, channels, output_size, sampling_ratio)


_operator = Operator(
    "ps_roi_align",
    "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale, int sampling_ratio",
    differentiable=("input",),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_position_sensitive.output,
    saves=_position_sensitive.saved,
    multiply_adds=_multiply_adds,
)


@_roi.not_torchvisions
def ps_roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
) -> Tensor:
    """Position-sensitive RoI align, in which each bin of a box reads its own input channels.

    Output channel c of bin (i, j) is the average of a grid of bilinear samples from input channel
    `(c * ph + i) * pw + j`. The samples are those of `roi_align` with `aligned=True`.

    Args:
        input: The feature maps, of shape (N, C * ph * pw, H, W).
        rois: The boxes, of shape (K, 5), as (image index, x1, y1, x2, y2). They get no gradient.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of `input`.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`. A sample more than one pixel off
        the map counts as zero, and a bin with no samples is zero.

    Example:
        >>> import torch
        >>> input = torch.arange(4.0).view(1, 4, 1, 1).expand(1, 4, 6, 6)  # channel c holds c
        >>> ps_roi_align(input, torch.tensor([[0.0, 1, 1, 5, 5]]), 2)
        tensor([[[[0., 1.],
                  [2., 3.]]]])
    """
    return _operator(input, rois, per_axis(output_size), spatial_scale, sampling_ratio)


class PSRoIAlign(nn.Module):
    """Position-sensitive RoI align as a layer. See `ps_roi_align` for the definition.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        sampling_ratio: The number of samples along each side of a bin. If it is not positive,
            each side gets its length in pixels, rounded up.

    Shape:
        - input: (N, C * ph * pw, H, W).
        - rois: (K, 5), as (image index, x1, y1, x2, y2).
        - output: (K, C, ph, pw).

    Example:
        >>> import torch
        >>> layer = PSRoIAlign(7, spatial_scale=1 / 16, sampling_ratio=2)
        >>> layer(torch.randn(1, 10 * 49, 20, 30), torch.tensor([[0.0, 40, 30, 200, 180]])).shape
        torch.Size([1, 10, 7, 7])
    """

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, sampling_ratio: int = 0
    ) -> None:
        super().__init__()
        self.output_size = per_axis(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio")
