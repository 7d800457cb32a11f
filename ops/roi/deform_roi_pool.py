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
    """Aligned, averaging `roi_align`, with each bin moved by its own offset.

    Args:
        input: (N, C, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2).
        offset: (K, 2, ph, pw), x before y. None or an empty tensor moves nothing.
        output_size, spatial_scale, sampling_ratio: as for `roi_align`.
        gamma: an offset of 1 moves a bin by this fraction of its box's width or height.

    Returns:
        (K, C, ph, pw) in input's dtype.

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
    """`deform_roi_pool` as mmcv spells it: `DeformRoIPoolFunction.apply(...)`."""

    apply = staticmethod(deform_roi_pool)


class DeformRoIPool(nn.Module):
    """`deform_roi_pool` as a layer."""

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
    """Pools, predicts offsets from the result, and pools again. C must be `output_channels`.

    Example:
        >>> import torch
        >>> layer = DeformRoIPoolPack(7, output_channels=8, deform_fc_channels=32)
        >>> layer(torch.randn(1, 8, 20, 30), torch.tensor([[0.0, 2, 3, 18, 15]])).shape
        torch.Size([1, 8, 7, 7])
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
    """`DeformRoIPoolPack` that also predicts a weight from 0 to 1 for each bin."""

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
