"""Deformable RoI pooling (Dai et al., "Deformable Convolutional Networks", 2017)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, linear_in_first, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_finite, check_tensor

__all__ = [
    "DeformRoIPool",
    "DeformRoIPoolFunction",
    "DeformRoIPoolPack",
    "ModulatedDeformRoIPoolPack",
    "deform_roi_pool",
]


def _check(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> None:
    _roi.check_boxes(input, rois, output_size, spatial_scale)
    _roi.check_sampling_ratio(sampling_ratio)
    check_finite("gamma", gamma)
    if offset is not None:
        check_tensor("offset", offset, FLOAT_DTYPES, "K, 2, ph, pw", rois.shape[0], 2, *output_size)


_operator = Operator(
    "deform_roi_pool",
    "Tensor input, Tensor rois, Tensor? offset, SymInt[2] output_size, float spatial_scale, "
    "int sampling_ratio, float gamma",
    differentiable=("input", "offset"),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_roi.pooled_output,
    saves=linear_in_first,
    multiply_adds=_roi.aligned_multiply_adds,
)


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Computes the aligned average of `roi_align`, with each bin moved by its own offset.

    Args:
        input: (N, C, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2). They get no gradient.
        offset: (K, 2, ph, pw), with x before y. None or an empty tensor moves nothing.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        gamma: an offset of 1 moves a bin by this fraction of its box's width or height.

    Returns:
        (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> import torch
        >>> input, box = torch.arange(4.0).view(1, 1, 1, 4), torch.tensor([[0.0, 0, 0, 2, 1]])
        >>> rightwards = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
        >>> deform_roi_pool(input, box, rightwards, 1, gamma=0.5)
        tensor([[[[1.5000]]]])
    """
    size = per_axis(output_size)
    offset = _unless_a_placeholder(offset, rois, size)
    return _operator(input, rois, offset, size, spatial_scale, sampling_ratio, gamma)


@fx.wrap
def _unless_a_placeholder(
    offset: Tensor | None, rois: Tensor, size: Sequence[int]
) -> Tensor | None:
    """Returns None for the empty tensor that mmcv's callers pass to mean no offsets.

    Offsets of the right shape for zero boxes are kept, so that the layers that predicted them still
    get gradients.
    """
    if offset is not None and offset.shape != (rois.shape[0], 2, *size) and offset.numel() == 0:
        return None
    return offset


class DeformRoIPoolFunction:
    """mmcv's class form of `deform_roi_pool`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.

    Shape:
        - Input: `input` (N, C, H, W), `rois` (K, 5) as (image index, x1, y1, x2, y2), and `offset`
            (K, 2, ph, pw) with x before y, or None.
        - Output: (K, C, ph, pw).

    State dict:
        None.

    Example:
        >>> import torch
        >>> input, box = torch.arange(4.0).view(1, 1, 1, 4), torch.tensor([[0.0, 0, 0, 2, 1]])
        >>> rightwards = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
        >>> DeformRoIPoolFunction.apply(input, box, rightwards, 1, 1.0, 0, 0.5)
        tensor([[[[1.5000]]]])
    """

    apply = staticmethod(deform_roi_pool)


class DeformRoIPool(nn.Module):
    """Deformable RoI pooling, whose offsets the caller supplies.

    It averages as `RoIAlign` does with `aligned=True`, after moving each bin by its offset. This is
    `deform_roi_pool` as a layer.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        gamma: an offset of 1 moves a bin by this fraction of its box's width or height.

    Shape:
        - Input: `input` (N, C, H, W), `rois` (K, 5) as (image index, x1, y1, x2, y2), and `offset`
            (K, 2, ph, pw) with x before y, or None.
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input, box = torch.arange(4.0).view(1, 1, 1, 4), torch.tensor([[0.0, 0, 0, 2, 1]])
        >>> rightwards = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
        >>> layer = DeformRoIPool(1, gamma=0.5)
        >>> layer(input, box).item(), layer(input, box, rightwards).item()
        (0.5, 1.5)
    """

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__()
        self.output_size = per_axis(output_size)
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)
        self.gamma = float(gamma)

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        grid = self.output_size, self.spatial_scale, self.sampling_ratio
        return deform_roi_pool(input, rois, offset, *grid, self.gamma)

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio", "gamma")


@fx.wrap
def _check_channels(owner: str, input: Tensor, channels: int) -> None:
    if input.dim() == 4 and input.shape[1] != channels:
        raise ValueError(
            f"{owner}: input has {input.shape[1]} channels; expected output_channels={channels}"
        )


class DeformRoIPoolPack(DeformRoIPool):
    """Deformable RoI pooling that predicts its own offsets.

    The layer pools once without offsets, predicts each bin's offset from the result with three
    linear layers, and pools again. The last linear layer starts at zero, so a new layer computes
    `RoIAlign`.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        output_channels: C, the channels of the input and of the result.
        deform_fc_channels: the width of the hidden layers.
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        gamma: an offset of 1 moves a bin by this fraction of its box's width or height.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        `weight` and `bias` of `offset_fc.0`, `offset_fc.2` and `offset_fc.4`.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 4, 2]])
        >>> layer = DeformRoIPoolPack((1, 2), output_channels=1, deform_fc_channels=8)
        >>> layer(input, box).flatten().tolist()
        [2.5, 4.5]
    """

    def __init__(
        self,
        output_size: Size,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels, self.deform_fc_channels = output_channels, deform_fc_channels
        bins, hidden = math.prod(self.output_size), deform_fc_channels
        self.offset_fc = _roi.perceptron(output_channels * bins, hidden, hidden, 2 * bins)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        return self._pool_moved(input, rois, self._pool_in_place(input, rois))

    def _pool_in_place(self, input: Tensor, rois: Tensor) -> Tensor:
        _check_channels(type(self).__name__, input, self.output_channels)
        return super().forward(input, rois).flatten(1)

    def _pool_moved(self, input: Tensor, rois: Tensor, features: Tensor) -> Tensor:
        offset = self.offset_fc(features).unflatten(1, (2, *self.output_size))
        return super().forward(input, rois, offset)


class ModulatedDeformRoIPoolPack(DeformRoIPoolPack):
    """Deformable RoI pooling that predicts an offset and a weight for each bin (DCNv2).

    It computes what `DeformRoIPoolPack` does, and multiplies each bin by a weight from 0 to 1. Two
    linear layers and a sigmoid predict the weights, which start at 0.5.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        output_channels: C, the channels of the input and of the result.
        deform_fc_channels: the width of the hidden layers.
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        gamma: an offset of 1 moves a bin by this fraction of its box's width or height.

    Shape:
        - Input: `input` (N, C, H, W), and `rois` (K, 5) as (image index, x1, y1, x2, y2).
        - Output: (K, C, ph, pw).

    State dict:
        `weight` and `bias` of `offset_fc.0`, `offset_fc.2`, `offset_fc.4`, `mask_fc.0` and
        `mask_fc.2`.

    Example:
        >>> import torch
        >>> input, box = torch.arange(8.0).view(1, 1, 2, 4), torch.tensor([[0.0, 0, 0, 4, 2]])
        >>> layer = ModulatedDeformRoIPoolPack((1, 2), output_channels=1, deform_fc_channels=8)
        >>> layer(input, box).flatten().tolist()  # half of each bin's mean
        [1.25, 2.25]
    """

    def __init__(
        self,
        output_size: Size,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__(
            output_size, output_channels, deform_fc_channels, spatial_scale, sampling_ratio, gamma
        )
        bins = math.prod(self.output_size)
        self.mask_fc = _roi.perceptron(output_channels * bins, deform_fc_channels, bins)
        self.mask_fc.append(nn.Sigmoid())

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        features = self._pool_in_place(input, rois)
        mask = self.mask_fc(features).unflatten(1, (1, *self.output_size))
        return self._pool_moved(input, rois, features) * mask
