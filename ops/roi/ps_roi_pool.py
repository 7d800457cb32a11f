"""Position-sensitive RoI pooling (Dai et al., "R-FCN", 2016)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _position_sensitive, _roi
from cvops.registry import Operator


def _check(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, skip_last: bool
) -> None:
    _position_sensitive.check(input, rois, output_size, spatial_scale)


_operator = Operator(
    "ps_roi_pool",
    "Tensor input, Tensor rois, SymInt[2] output_size, float spatial_scale, bool skip_last",
    differentiable=("input",),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_position_sensitive.output,
    saves=_position_sensitive.saved,
)


@_roi.not_torchvisions
def ps_roi_pool(
    input: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    skip_last: bool = False,
) -> Tensor:
    """Position-sensitive RoI pooling, in which each bin of a box averages its own input channels.

    Output channel c of bin (i, j) is the average of the pixels that the bin overlaps in input
    channel `(c * ph + i) * pw + j`. There is no interpolation. A box's scaled corners are rounded
    to whole pixels, with halves away from zero, and it is at least one pixel high and wide.

    Args:
        input: The feature maps, of shape (N, C * ph * pw, H, W).
        rois: The boxes, of shape (K, 5), as (image index, x1, y1, x2, y2). Column x2 and row y2 lie
            just outside the box. The boxes get no gradient.
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of `input`.
        skip_last: Whether to treat the map's last row and last column as off the map.
            `torchvision.ops.ps_roi_pool` does, so set this for weights that were trained with it.

    Returns:
        A tensor of shape (K, C, ph, pw) in the dtype of `input`. Pixels off the map are left out of
        the average, and a bin with no pixels is zero.

    Example:
        >>> import torch
        >>> input = torch.arange(16.0).view(1, 2, 2, 4)
        >>> box = torch.tensor([[0.0, 0, 0, 4, 2]])
        >>> ps_roi_pool(input, box, (1, 2))  # the left of channel 0, and the right of channel 1
        tensor([[[[ 2.5000, 12.5000]]]])
        >>> ps_roi_pool(input, box, (1, 2), skip_last=True)
        tensor([[[[ 0.5000, 10.0000]]]])
    """
    return _operator(input, rois, per_axis(output_size), spatial_scale, skip_last)


class PSRoIPool(nn.Module):
    """Position-sensitive RoI pooling as a layer. See `ps_roi_pool` for the definition.

    The layer has no parameters or buffers, so its state dict is empty.

    Args:
        output_size: The number of bins in a box, as an int or as (ph, pw).
        spatial_scale: The factor that converts the boxes' coordinates to pixels of the input.
        skip_last: Whether to treat the map's last row and last column as off the map, as
            `torchvision.ops.PSRoIPool` does.

    Shape:
        - input: (N, C * ph * pw, H, W).
        - rois: (K, 5), as (image index, x1, y1, x2, y2).
        - output: (K, C, ph, pw).

    Example:
        >>> import torch
        >>> layer = PSRoIPool(3, spatial_scale=1 / 16)
        >>> scores = layer(torch.randn(1, 21 * 9, 20, 30), torch.tensor([[0.0, 40, 30, 200, 180]]))
        >>> scores.mean((2, 3)).shape  # R-FCN's bins vote for each of 21 classes
        torch.Size([1, 21])
    """

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, skip_last: bool = False
    ) -> None:
        super().__init__()
        self.output_size = per_axis(output_size)
        self.spatial_scale, self.skip_last = float(spatial_scale), skip_last

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale, self.skip_last)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "skip_last")
